from pathlib import Path

from engine.process.launcher import Launcher


def test_the_thread_that_prevents_forking_is_named(monkeypatch, caplog):
    Path("outer.py").write_text("import inner")
    Path("inner.py").write_text(
        "import threading, time\n"
        "threading.Thread(target=time.sleep, args=[60], name='uploader', daemon=True).start()"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    monkeypatch.setattr("engine.process.launcher.log.handlers", [caplog.handler])
    with Launcher(["outer"]) as launcher:
        launcher.warm_up()
    assert "importing outer starts threads (uploader)" in caplog.text


def test_pyarrow_leaves_the_warm_process_fit_to_fork():
    with Launcher(["pyarrow", "pandas"]) as launcher:
        launcher.warm_up()
        assert launcher.preload == ("pyarrow", "pandas")
