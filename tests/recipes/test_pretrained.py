"""The recipes lora, seq2seq and detection, beside plain loops and the libraries' own tools."""

import csv
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from conformance import plain_loop
from engine import InputError
from engine.config.layers import read_layers
from engine.config.load import parse
from engine.task.discovery import load_config, new_task
from harness import TEMPLATE, assert_same_run, history, record, table, weights

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"  # It is stored in bfloat16.
T5, RESNET = "google-t5/t5-small", "timm/resnet18.a1_in1k"
RUN = Path("run")
TRAIN = [("Name a colour.", "Blue"), ("Two and two?", "That is four."), ("Hi", "Hello there")]
TRAIN += [("What is the capital of Norway?", "Oslo")]
VAL = [("Greet me, please.", "Hello"), ("Dog", "It barks at night.")]
SMALL = ["hardware={device: cpu, threads: 1}", "loader={batch_size: 2, num_workers: 0}"]
SMALL += ["train.epochs=2", "schedule={name: constant, warmup_steps: 0}"]


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path_factory):
    """Returns a function that downloads a model, and gives its folder."""
    cache = tmp_path_factory.getbasetemp() / "huggingface"
    monkeypatch.setenv("HF_HOME", str(cache))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")

    def download(name):
        from huggingface_hub import snapshot_download

        wanted = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": ["*/*"]}
        try:
            return snapshot_download(name, cache_dir=cache / "hub", **wanted)
        except OSError as error:
            pytest.skip(f"the Hugging Face hub is out of reach: {error!r:.200}")

    return download


def task_of(recipe, *keys):
    layers, _ = read_layers(TEMPLATE / "recipes" / f"{recipe}.yaml", keys)
    return new_task(load_config(parse(layers)))


def write_rows(path, rows):
    """Write JSONL, or CSV as Excel does."""
    with open(path, "w", newline="", encoding="utf-8-sig") as file:
        if path.endswith(".jsonl"):
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    return f"data.path={path}"


def write_pairs(path, train=TRAIN):
    parts = {"train": train, "val": VAL}
    rows = [{"input": a, "output": b, "split": k} for k in parts for a, b in parts[k]]
    return write_rows(path, rows)


def train_with_and_without_a_kill(cli, recipe, *keys):
    keys = ["-c", cli.project / "recipes" / f"{recipe}.yaml", *SMALL, *keys]
    cli.run("train.py", *keys, "--run-dir", "unbroken")
    running = cli.start("train.py", *keys, "--run-dir", RUN, HOLD_AT_SAVE=2).until_held()
    os.kill(running.pid, signal.SIGKILL)
    running.wait(-9)
    resumed = cli.run("train.py", "--resume", RUN)
    assert "Continuing after step 2" in resumed.err and record(RUN)["exact"] is True
    assert_same_run(RUN, Path("unbroken"))


def plain_weights(build, batch_of, lr):
    """Return the trainable weights of the textbook loop, with the loss that transformers has."""
    torch.set_num_threads(1)
    plain_loop.seed("model")
    model = build().train()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr, weight_decay=0, fused=True)
    orders = [torch.randperm(4, generator=plain_loop.generator("order", epoch)) for epoch in (0, 1)]
    for step, rows in enumerate(torch.cat(orders).split(2)):
        plain_loop.seed("step", step, 0)
        optimizer.zero_grad()
        model(**batch_of([TRAIN[row] for row in rows])).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1)
        optimizer.step()
    return {name: each.detach() for name, each in trained.items()}


def test_lora_is_a_plain_loop_and_peft_loads_its_export(cli, hub):
    from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

    # Three of its thirty layers are quicker, and still have 150 MB of frozen weights.
    tokenizer, folder = AutoTokenizer.from_pretrained(whole := hub(CHAT)), Path("base").absolute()
    AutoModelForCausalLM.from_pretrained(whole, num_hidden_layers=3).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    cli.preload("peft", "transformers:LlamaForCausalLM", "transformers:AutoTokenizer", "pandas")
    keys = [write_pairs("pairs.jsonl"), f"model.name={folder}", "data.max_new_tokens=4"]
    train_with_and_without_a_kill(cli, "lora", *keys)
    assert sum(path.stat().st_size for path in RUN.rglob("*.pt")) < 10e6

    def prompt(text):
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids

    def padded(pairs, side):
        rows = [(prompt(a), tokenizer.encode(f"{b}<|im_end|>")) for a, b in pairs]
        samples = [{"input_ids": a + b, "labels": [-100] * len(a) + b} for a, b in rows]
        tokenizer.padding_side = side
        return DataCollatorForSeq2Seq(tokenizer)(samples)

    def batch_of(pairs):
        """It has the recipe's shapes, since other shapes would round differently."""
        batch = padded(pairs, "left")
        width = int((batch.labels != -100).sum(1).max())
        labels, mask = batch.labels[:, -width:].contiguous(), batch.attention_mask[:, :-1]
        inputs = {"input_ids": batch.input_ids[:, :-1], "attention_mask": mask}
        inputs |= {"position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": width}
        return inputs | {"labels": labels, "shift_labels": labels}

    def build():
        base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16))

    torch.testing.assert_close(weights(RUN), plain_weights(build, batch_of, 1e-3), rtol=0, atol=0)

    texts = [text for text, _ in VAL]
    predicted = table(cli.run("predict.py", RUN, *texts))
    cli.run("export.py", RUN, "-o", "adapter/")
    model = AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained("adapter")
    for text, row in zip(texts, predicted, strict=True):
        written = model.generate(torch.tensor([prompt(text)]), max_new_tokens=4)
        answer = tokenizer.decode(written[0, len(prompt(text)) :], skip_special_tokens=True)
        assert answer and row == {"input": text, "output": answer}
    with torch.no_grad():
        loss = model(**padded(VAL, "right")).loss.item()
    assert record(RUN)["metrics"]["val/loss"] == pytest.approx(loss, rel=1e-4)


def test_a_sharded_language_model_is_one_devices_and_a_kill_changes_no_bit(cli, hub):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, folder = AutoTokenizer.from_pretrained(whole := hub(CHAT)), Path("base").absolute()
    AutoModelForCausalLM.from_pretrained(whole, num_hidden_layers=2).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    cli.preload("peft", "transformers:LlamaForCausalLM", "transformers:AutoTokenizer", "pandas")
    pairs = write_pairs("pairs.jsonl", [*TRAIN, ("Cat", "It purrs.")])  # Batches of 3 and 2.
    keys = [pairs, f"model.name={folder}", "data.max_new_tokens=4"]
    keys += ["loader.batch_size=3", "optim={name: sgd, lr: 0.1}"]  # Adam magnifies any rounding.
    command = ["train.py", "-c", cli.project / "recipes/lora.yaml", *SMALL, *keys]
    cli.run(*command, "--run-dir", "one")
    cli.run(*command, "hardware={strategy: fsdp, devices: 3}", "--run-dir", "three")
    keys += ["hardware={strategy: fsdp, devices: 2}"]
    train_with_and_without_a_kill(cli, "lora", *keys)
    for run in (RUN, Path("three")):
        torch.testing.assert_close(weights(run), weights(Path("one")), rtol=0, atol=1e-5)
        assert record(run)["metrics"] == pytest.approx(record(Path("one"))["metrics"], rel=1e-4)


def test_seq2seq_is_a_plain_loop_and_transformers_loads_its_export(cli, hub):
    from sacrebleu import corpus_chrf
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

    folder = hub(T5)
    cli.preload("transformers:T5ForConditionalGeneration", "transformers:AutoTokenizer", "pandas")
    train_with_and_without_a_kill(cli, "seq2seq", write_pairs("pairs.csv"), f"model.name={folder}")

    tokenizer = AutoTokenizer.from_pretrained(folder)
    collate = DataCollatorForSeq2Seq(tokenizer)
    expected = plain_weights(
        lambda: AutoModelForSeq2SeqLM.from_pretrained(folder, use_cache=False),
        lambda pairs: collate([tokenizer(a, text_target=b) for a, b in pairs]),
        5e-4,
    )
    ours = weights(RUN)
    torch.testing.assert_close({name: ours[name] for name in expected}, expected, rtol=0, atol=0)

    write_rows("new.csv", [{"id": n, "input": text} for n, (text, _) in enumerate(VAL)])
    predicted = table(cli.run("predict.py", RUN, "new.csv"))
    cli.run("export.py", RUN, "-o", "model/")
    model = AutoModelForSeq2SeqLM.from_pretrained("model")
    tokenizer = AutoTokenizer.from_pretrained("model")
    alone = [model.generate(**tokenizer(text, return_tensors="pt"))[0] for text, _ in VAL]
    written = tokenizer.batch_decode(alone, skip_special_tokens=True)
    assert [row["output"] for row in predicted] == written and all(written)
    chrf = corpus_chrf(written, [[output for _, output in VAL]]).score
    assert record(RUN)["metrics"]["val/chrf"] == chrf > 0


def test_lora_without_a_chat_template_and_with_frozen_weights_in_bfloat16(hub):
    task = task_of("lora", f"model.name={hub('distilbert/distilgpt2')}", "model.dtype=bfloat16")
    prompt, answer = task.load_data()["train"][0]
    assert task.tokenizer.decode(prompt).endswith("\n") and answer[-1] == 50256
    dtypes = {(each.requires_grad, each.dtype) for each in task.build_model().parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
    key = write_rows("long.jsonl", [{"input": f"{n} " * 1100, "output": "a"} for n in range(9)])
    with pytest.raises(InputError, match="context of 1024 tokens"):
        task_of("lora", f"model.name={task.config.model.name}", key).load_data()


def test_lora_generates_greedily_up_to_the_end_of_its_context(hub):
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(hub("distilbert/distilgpt2"))
    plain = GPT2LMHeadModel(GPT2Config(n_positions=12, n_embd=4, n_layer=1, n_head=1)).eval()
    plain.generation_config.update(repetition_penalty=9.0, no_repeat_ngram_size=1)
    plain.save_pretrained("tiny"), tokenizer.save_pretrained("tiny")

    def greedy(text):
        tokens = start = tokenizer.encode(f"{text}\n")
        while len(tokens) <= 12 and len(tokens) < len(start) + 6:
            tokens = [*tokens, int(plain(torch.tensor([tokens])).logits[0, -1].argmax())]
        return tokenizer.decode(tokens[len(start) :])

    task, texts = task_of("lora", "model.name=tiny", "data.max_new_tokens=6"), ["a", "a " * 8 + "a"]
    model = task.build_model().eval()
    assert task.generate(model, texts) == list(map(greedy, texts))
    with pytest.raises(InputError, match="longer than the 12 tokens"):
        task.generate(model, ["a " * 20])


def test_seq2seq_drops_a_summarisers_settings_and_warns_of_line_breaks(hub, caplog):
    from transformers import AutoTokenizer, GenerationConfig, T5Config, T5ForConditionalGeneration

    size = T5Config(d_model=4, d_kv=4, d_ff=4, num_layers=1, num_heads=1, decoder_start_token_id=0)
    stored = T5ForConditionalGeneration(size)
    stored.generation_config.update(min_length=56, num_beams=4, length_penalty=2.0)
    stored.save_pretrained("tiny"), AutoTokenizer.from_pretrained(hub(T5)).save_pretrained("tiny")
    pairs = write_pairs("pairs.jsonl", [*TRAIN, ("Two lines", "one\ntwo")])
    task = task_of("seq2seq", "model.name=tiny", pairs)
    task.load_data()
    assert "1 output(s), such as 'one\\ntwo'" in caplog.text
    task.build_model().save_pretrained("exported")
    settings = GenerationConfig.from_pretrained("exported")
    assert not settings.min_length and (settings.num_beams, settings.eos_token_id) == (1, 1)


def test_a_decoder_classifies_a_text_alike_alone_and_padded(hub):
    task = task_of("text_classifier", f"model.name={hub('distilbert/distilgpt2')}")
    task.load_data()
    model, samples = task.build_model().eval(), [("Fine.", 0), ("It was a dull book.", 1)]
    alone, padded = (task.forward(model, task.collate(samples[:n])[0])[0] for n in (1, 2))
    torch.testing.assert_close(alone, padded, rtol=0, atol=1e-4)


def test_the_indentation_of_code_in_jsonl_is_kept():
    rows = [{"input": f"def f{n}():\n", "output": f"    return {n}\n"} for n in range(20)]
    write_rows("code.jsonl", [*rows, {"input": "a", "output": " "}])
    pairs = sum(pairs_in("code.jsonl").values(), [])
    assert sorted(pairs) == sorted(tuple(row.values()) for row in rows)


def pairs_in(path, **keys):
    from recipes._pairs import PairData, load_pairs

    return load_pairs(PairData(path=Path(path), **keys), [], 0)


@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.csv"])
def test_copies_of_an_input_stay_on_one_side(name):
    forms = ['Say "{}";\nnow.', 'say  "{}";\nNOW.']
    rows = [{"input": form.format(n), "output": f"00{n}"} for form in forms for n in range(30)]
    write_rows(name, [*rows, {"input": "Say nothing.", "output": ""}])
    sets = pairs_in(name)
    assert sorted(sum(sets.values(), [])) == sorted(tuple(row.values()) for row in rows)
    assert [len({output for _, output in part}) for part in sets.values()] == [24, 3, 3]


def test_a_folders_own_split_is_used_without_the_copies_of_its_test_rows():
    Path("data").mkdir()
    write_rows("data/train.jsonl", [{"input": f"Q{n}", "output": n} for n in range(12)])
    write_rows("data/test.jsonl", [{"input": f"Q{n}", "output": n} for n in range(10, 14)])
    sets = pairs_in("data")
    assert sets["test"] == [(f"Q{n}", str(n)) for n in range(10, 14)]
    assert sorted(sets["train"] + sets["val"]) == [(f"Q{n}", str(n)) for n in range(10)]


def test_an_instruction_is_not_dropped_unasked():
    rows = [{"instruction": f"Add {n}.", "input": "7" * (n % 2), "output": "x"} for n in range(9)]
    write_rows("alpaca.jsonl", rows)
    with pytest.raises(InputError, match=r"data.input=\[instruction,input\]"):
        pairs_in("alpaca.jsonl")
    pairs = sum(pairs_in("alpaca.jsonl", input=("instruction", "input")).values(), [])
    assert sorted(pairs)[:2] == [("Add 0.", "x"), ("Add 1.\n\n7", "x")]


def write_coco(path, numbers, edit=lambda coco: None):
    """Images of two sizes with a cat each, but that 1 is empty and 2 also has a crowd of dogs."""
    (folder := Path(path).parent).mkdir(exist_ok=True)
    coco = {"categories": [{"id": 17, "name": "cat"}, {"id": 0, "name": "dog"}]}
    coco |= {"images": [], "annotations": []}
    for n in numbers:
        image = Image.new("L", (64 + 16 * (n % 2), 64), n)
        image.paste(255, (8 + n, 10, 38 + n, 50))
        image.save(folder / f"{n}.png")
        coco["images"].append({"id": n, "file_name": f"{n}.png", "width": image.width})
        boxes = [(17, [8 + n, 10, 30, 40], 0)] * (n != 1) + [(0, [0, 0, 9, 64], 1)] * (n == 2)
        for kind, box, crowd in boxes:
            facts = {"image_id": n, "category_id": kind, "bbox": box, "iscrowd": crowd}
            facts |= {"id": len(coco["annotations"]) + 1, "area": box[2] * box[3]}
            coco["annotations"].append(facts)
    edit(coco)
    Path(path).write_text(json.dumps(coco), encoding="utf-8-sig")
    return coco


def test_detection_resumes_exactly_and_its_map_is_that_of_its_predictions(cli, hub):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    hub(RESNET)
    cli.preload("timm", "pycocotools.cocoeval", "pandas")
    write_coco("train/boxes.json", range(4))
    truth = COCO()
    truth.dataset = write_coco("valid/boxes.json", [4, 5]) | {"info": {}}
    truth.createIndex()
    keys = ["data={path: train/boxes.json, val: valid/boxes.json, min_score: 0}"]
    train_with_and_without_a_kill(cli, "detection", *keys)
    assert history(RUN)[-1]["step"] == 4

    rows = table(cli.run("predict.py", RUN, "valid/4.png", "valid/5.png"))
    found = [
        box | {"image_id": n, "category_id": {"cat": 17, "dog": 0}[box["class"]]}
        for n, row in enumerate(rows, 4)
        for box in json.loads(row["boxes"])
    ]
    scorer = COCOeval(truth, truth.loadRes(found), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert scorer.stats[0] > 0.01
    assert record(RUN)["metrics"]["val/map"] == pytest.approx(scorer.stats[0], rel=0.02)


def test_map_counts_missed_boxes_and_ignores_crowds():
    write_coco("a.json", range(4), lambda coco: coco["images"][3].update(split="valid"))
    task = task_of("detection", "data.path=a.json")
    sets = task.load_data()
    true = [target for _, target in [*sets["train"], *sets["val"]]]
    assert [each["labels"].tolist() for each in true] == [[1], [], [1, 2], [1]]
    assert true[3]["boxes"].tolist() == [[11, 10, 41, 50]]
    found = [{k: each[k][:1] for k in ("boxes", "labels")} for each in true]
    assert task.summarize({"found": found, "true": true})["map"] == pytest.approx(1)
    # Of COCO's 101 levels of recall, 67 are reached with two of three boxes.
    scores = task.summarize({"found": [*found[:3], found[1]], "true": true})
    assert scores["map"] == pytest.approx(67 / 101)
    assert task.summarize({"found": [found[1]] * 4, "true": true})["map"] == 0


def test_copies_of_an_image_stay_on_one_side():
    write_coco("a.json", range(30))
    for n in range(10, 30):
        Path(f"{n}.png").write_bytes(Path(f"{n % 10}.png").read_bytes())
    sets = task_of("detection", "data.path=a.json").load_data()
    shades = [[round(255 * image[0, 0, 0].item()) for image, _ in each] for each in sets.values()]
    assert [(len(each), len(set(each))) for each in shades] == [(24, 8), (3, 1), (3, 1)]


def test_a_photo_is_turned_upright():
    write_coco("a.json", range(9), lambda coco: coco["images"][3].update(split="test"))
    upright, exif = np.array(Image.open("3.png")), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)).save("3.png", exif=exif)
    image, _ = task_of("detection", "data.path=a.json").load_data()["test"][0]
    assert np.array_equal((255 * image[0]).round(), upright)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("annotations", {"bbox": [1, 2, 3]}, "not in COCO's format. annotations.0.bbox"),
        ("annotations", {"category_id": 5}, "annotations.0 names an unlisted"),
        ("images", {"id": 1}, "two images or two categories have one id"),
        ("images", {"file_name": "gone.png"}, "gone.png. Set data.images"),
        ("images", {"width": 640}, "gives another size"),
        ("images", {"split": "maybe"}, "not train, val or test"),
    ],
)
def test_a_faulty_coco_file_is_refused(part, change, message):
    write_coco("a.json", range(4), lambda coco: coco[part][0].update(change))
    with pytest.raises(InputError, match=message):
        task_of("detection", "data.path=a.json").load_data()


def test_a_detector_of_torchvision_keeps_its_weights_and_gets_a_new_head(monkeypatch):
    """Its weights are not on the hub, so random ones stand in for the download."""
    from torchvision import models

    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    stored = models.get_model(name, weights_backbone=None).state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: dict(stored))
    task = task_of("detection", f"model.name={name}")
    task.prepare()
    image, target = task.load_data()["train"][0]
    model = task.build_model()
    assert torch.equal(model.roi_heads.box_head.fc7.weight, stored["roi_heads.box_head.fc7.weight"])
    assert model.roi_heads.box_predictor.cls_score.out_features == 4
    assert sum(model([image], [target]).values()).isfinite()


def test_a_detector_finds_as_many_boxes_as_its_data_has_and_needs_a_free_size(hub):
    def crowded(coco):
        coco["annotations"] += [coco["annotations"][0] | {"id": 100 + n} for n in range(149)]

    hub(RESNET)
    write_coco("train/boxes.json", range(4), crowded), write_coco("val/boxes.json", [4, 5])
    data = "data={path: train/boxes.json, val: val/boxes.json}"
    (task := task_of("detection", data)).load_data()
    assert task.build_model().roi_heads.detections_per_img == 300
    (task := task_of("detection", data, "model.name=vit_tiny_patch16_224")).load_data()
    with pytest.raises(InputError, match="one size only"):
        task.build_model()
