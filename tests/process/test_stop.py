ODD = "task=odd"  # tests/fixture_tasks/odd.py


def test_a_tasks_own_process_pool_can_be_terminated(cli):
    process = cli.start(
        "train.py", "-c", cli.config("toy"), ODD, "train.epochs=1", ODD_BEHAVIOUR="pool"
    )
    assert "Traceback" not in process.wait(seconds=60).err
