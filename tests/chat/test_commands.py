"""From a base model to one that converses, through the commands."""

import io
import itertools
import json
import shutil

import pytest
import torch

import tencentpretrain
from tencentpretrain.chat.chatml import CHATML
from tencentpretrain.chat.messages import Conversation
from tencentpretrain.checkpoint import read_checkpoint
from tencentpretrain.config.tools import SamplingConfig
from tencentpretrain.errors import InputError
from tests.chat.cases import (
    CHAT,
    DPO,
    answer,
    conversations,
    jsonl,
    preferences,
    prepare,
    save_model,
    their_reply,
    turns,
)
from tests.huggingface_models import load_whole, transformers
from tests.support import Workspace, takes_long, untimed

pytestmark = pytest.mark.xdist_group("chat")
FROM_BASE = f"{CHAT} --pretrained_model_path base"
FROM_TUNED = f"{DPO} --pretrained_model_path tuned"
STUDENT = f"{CHAT} --teacher_model_path tuned --teacher_layers 1"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("chat"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(space.folder)
        prepare(space)
        log = space.run(f"{FROM_BASE} --output_model_path tuned --epochs_num 20 --dev_fraction 0").log
    return space.folder, log


@pytest.fixture
def space(space, trained):
    shutil.copytree(trained[0], space.folder, dirs_exist_ok=True)
    return space


def test_a_base_model_gets_chatml_and_learns_to_answer_and_stop(space, trained):
    assert "with the new tokens <|im_start|> <|im_end|>" in trained[1]
    model = tencentpretrain.load("tuned")
    assert model.chat("red") == "green blue"
    assert model.chat(turns("red", "green blue", "owl")) == "bee ant"
    with pytest.raises(InputError, match="must end with a turn"):
        model.chat(turns("red", "green blue"))


@pytest.mark.parametrize("template", [None, CHATML], ids=["no template", "its own"])
def test_markers_that_a_base_model_only_reserves_start_anew(space, template):
    save_model("reserving", markers=("<|im_start|>", "<|im_end|>"), template=template)
    line = f"{CHAT} --pretrained_model_path reserving --epochs_num 0"
    assert "new tokens" not in space.run(f"{line} --output_model_path kept").log
    model = load_whole("reserving")
    model.lm_head.weight.data[2] = model.lm_head.weight.data[3]
    model.save_pretrained("reserving")
    assert "new tokens" in space.run(f"{line} --output_model_path renewed").log
    rows = space.weights("renewed")["target.lm.output_layer.weight"]
    assert torch.equal(rows[3], rows[0]) and len(rows) == model.config.vocab_size
    space.write("reserving/generation_config.json", json.dumps({"eos_token_id": 3}))  # Now it is a chat model.
    assert "new tokens" not in space.run(f"{line} --output_model_path trusted").log


def test_the_export_has_the_template_and_stops(space):
    space.run("convert_to_huggingface --input_model_path tuned --output_model_path exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    assert their_reply(load_whole("exported"), tokenizer, turns("cat")) == "dog fox"
    assert tencentpretrain.load("exported").chat("cat") == "dog fox"


def test_the_terminal(space, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("red\n\ncat\n/new\nowl\n"))
    assert space.run("chat --load_model_path tuned").out == "green blue\ndog fox\nbee ant\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("red\ncat\nowl\n"))
    result = space.run("chat --load_model_path tuned --seq_length 24")
    assert result.out == "green blue\ndog fox\nbee ant\n" and "not shown its first" in result.log
    assert "has no chat template" in space.error("chat --load_model_path base")


def test_a_reply_arrives_in_pieces(space):
    pieces = []
    reply = tencentpretrain.load("tuned")._assistant.reply(
        Conversation(turns("red")), SamplingConfig(greedy=True), pieces.append
    )
    assert "".join(pieces) == f"{reply}\n" and len(list(filter(None, pieces))) > 2


@pytest.mark.parametrize("beams", [1, 3])
def test_the_generation_config_is_honoured(space, beams):
    stated = {"do_sample": False, "repetition_penalty": 1.7, "num_beams": beams, "max_new_tokens": 12}
    space.write("base/generation_config.json", json.dumps(stated | {"eos_token_id": 0}))
    tokenizer, model = transformers.AutoTokenizer.from_pretrained("base"), load_whole("base")
    written = model.generate(**tokenizer("red green", return_tensors="pt"))
    ours = tencentpretrain.load("base")
    assert ours.generate(["red green"]) == [tokenizer.decode(written[0], skip_special_tokens=True)]
    assert ours.generate(["red green"]) != ours.generate(["red green"], repetition_penalty=0.5)


def test_a_model_with_a_word_piece_vocabulary_converses(space):
    space.dataset("lm")
    space.config("llama/tiny", max_seq_length=64)
    space.run("pretrain --config_path config.json --output_model_path own --total_steps 1")
    space.run(f"{CHAT} --pretrained_model_path own-1 --output_model_path talks --epochs_num 20 --dev_fraction 0")
    assert tencentpretrain.load("talks").chat("red") == "green blue"


def test_the_same_rows_in_other_files_train_the_same_model(space):
    pandas = pytest.importorskip("pandas")
    words = ["red", "cat", "owl", "blue"]
    space.write("a.jsonl", jsonl({"messages": turns(f"say\n\n{word}", answer(word))} for word in words))
    dolly = [{"instruction": "say", "context": word, "response": answer(word), "category": "qa"} for word in words]
    space.write("b.json", json.dumps(dolly, indent=2))
    pandas.DataFrame(dolly).to_csv("c.csv", index=False)
    pandas.read_json("a.jsonl", lines=True).to_parquet("d.parquet")
    space.write("e.jsonl", jsonl({"q": f"say\n\n{word}", "a": answer(word)} for word in words))
    asked = [json.dumps(turns(f"say\n\n{word}")) for word in words]
    mixed = [
        {"instruction": "say", "input": words[0], "output": answer(words[0]), "text": "unused"},
        dolly[1],
        {"prompt": asked[2], "completion": answer(words[2])},
        {"messages": asked[3], "response": answer(words[3])},
    ]
    space.write("f.jsonl", jsonl(mixed))
    pandas.DataFrame(mixed).to_csv("g.csv", index=False)
    pandas.DataFrame(mixed).to_parquet("h.parquet")
    space.write("i.jsonl", (space.folder / "a.jsonl").read_text().replace('"messages"', '"dialog"'))
    named = ("e.jsonl --text_column q --label_column a", "i.jsonl --text_column dialog")
    for name in ("a.jsonl", "b.json", "c.csv", "d.parquet", "f.jsonl", "g.csv", "h.parquet", *named):
        space.run(f"{FROM_BASE} --train_path {name} --output_model_path from_{name[0]} --dev_fraction 0")
        space.assert_same_weights("from_a", f"from_{name[0]}")


def test_parquet_invents_no_arguments_for_a_tool_call(space):
    calls = ({"name": "weather", "arguments": {"city": "red"}}, {"name": "add", "arguments": {"a": 1}})
    rows = [{"messages": [*turns("red"), {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    space.write("calls.jsonl", jsonl(rows))
    pytest.importorskip("pandas").DataFrame(rows).to_parquet("calls.parquet")
    for suffix in ("jsonl", "parquet"):
        log = space.run(f"{FROM_BASE} --train_path calls.{suffix} --output_model_path {suffix} --dev_fraction 0").log
        assert "The run has only 2 updates" in log
    space.assert_same_weights("jsonl", "parquet")


def test_label_smoothing_stays_out_of_the_scores(space):
    line = f"{CHAT} --pretrained_model_path tuned --epochs_num 0"
    space.run(f"{line} --output_model_path plain")
    space.run(f"{line} --output_model_path smooth --label_smoothing 0.5")
    assert space.metrics("smooth")[0]["loss"] == space.metrics("plain")[0]["loss"]


@pytest.mark.parametrize(
    ("command", "row", "cause"),
    [
        (CHAT, {"messages": turns("red")}, "has no assistant turn"),
        (CHAT, {"messages": [{"role": "robot", "content": "red"}]}, "messages[0] has the unknown role 'robot'"),
        (CHAT, {"messages": turns("red", " ")}, "has an empty assistant turn"),
        (CHAT, {"messages": turns([{"type": "image"}], "red")}, "messages[0] must hold text"),
        (CHAT, {"messages": "red"}, "messages must be a list"),
        (CHAT, {"prompt": "red"}, "has no assistant turn"),
        (CHAT, {"completion": "red"}, "needs messages, conversations"),
        (CHAT, {"messages": [{"role": "user", "text": "red"}]}, "messages[0] has no content"),
        (CHAT, {"messages": turns("stop", "red")}, "the chat template fails: no stopping"),
        (DPO, {"prompt": "red", "chosen": "green", "rejected": "green"}, "chosen and rejected are the same"),
        (DPO, {"chosen": "green", "rejected": "blue"}, "has no prompt"),
        (DPO, {"chosen": turns("red", "green"), "rejected": turns("cat", "dog")}, "must each go on from the same"),
    ],
)
def test_a_bad_row_is_named(space, command, row, cause):
    raising = "{% for m in messages %}{{ raise_exception('no stopping') if m.content == 'stop' }}{{ m.content }}<eos>"
    space.write("raising.jinja", raising + "{% endfor %}")
    space.write("bad.jsonl", jsonl([*(conversations if command == CHAT else preferences)()[:2], row]))
    line = f"{command} --pretrained_model_path base --train_path bad.jsonl --chat_template_path raising.jinja"
    error = space.error(f"{line} --output_model_path out")
    assert error.startswith("error: bad.jsonl:3: ") and cause in error
    assert "1 of 3 rows were dropped" in space.run(f"{line} --output_model_path out --skip_bad_rows").log


def test_the_length_follows_the_data_and_losses_are_warned_of(space):
    long_answer, long_question = turns("red", "green " * 200), turns("red " * 200, "green")
    space.write("chat.jsonl", jsonl([*conversations(8), {"messages": long_answer}, {"messages": long_question}]))
    log = space.run(f"{FROM_BASE} --output_model_path out --epochs_num 0").log
    assert "The longest row has 128 tokens" in log
    assert "1 of 10 rows were dropped" in log and "1 of 10 rows were cut" in log


def test_batches_fill_the_budget(space):
    space.run(f"{FROM_BASE} --output_model_path out --epochs_num 1 --report_steps 1 --dev_fraction 0")
    totals = [0, *(row["tokens"] for row in space.metrics("out", "train"))]
    sizes = sorted(after - before for before, after in itertools.pairwise(totals))
    assert sizes[-1] <= 256 and sizes[1] > 0.9 * 256
    space.run(f"{FROM_BASE.replace('--batch_tokens 256', '--batch_size 16')} --output_model_path rows --dev_fraction 0")
    assert (last := space.metrics("rows")[-1])["step"] == 8 and last["tokens"] == 2 * totals[-1]


def test_dpo_starts_at_its_reference_and_learns(space):
    space.run(f"{FROM_TUNED} --output_model_path aligned --epochs_num 2 --report_steps 1 --dev_fraction 0.2")
    first, last = space.metrics("aligned", "train")[0], space.metrics("aligned", "dev")[-1]
    assert (first["loss"], first["margin"]) == pytest.approx((0.693147, 0), abs=1e-4)
    assert last["acc"] == 1 and last["margin"] > 0.1
    assert tencentpretrain.load("aligned").chat("red") == "green blue"


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2)])
def test_sharing_the_prompt_changes_nothing(space, precision, tolerance):
    line = f"{FROM_TUNED} --precision {precision} --checkpoint_activations"
    space.run(f"{line} --output_model_path shared")
    space.run(f"{line} --output_model_path plain --fast_paths none")
    assert space.metrics("shared")[-1]["margin"] == pytest.approx(space.metrics("plain")[-1]["margin"], abs=tolerance)


@pytest.mark.parametrize(
    "line",
    [FROM_BASE, FROM_TUNED, f"{FROM_TUNED} --use_lora", f"{FROM_BASE} --use_lora", STUDENT],
)
def test_resuming_is_exact(space, line):
    line += " --epochs_num 2 --report_steps 1"
    space.run(f"{line} --output_model_path whole")
    space.run(f"{line} --output_model_path parts --stop_at_step 3")
    log = space.run(f"finetune {line.split()[1]} --output_model_path parts --resume").log
    assert "starting model" not in log
    space.assert_same_weights("whole", "parts")
    assert untimed(space.metrics("whole")) == untimed(space.metrics("parts"))


def test_a_student_starts_from_the_teachers_layers_and_learns_from_it(space):
    student = f"{STUDENT} --teacher_weight 1"
    space.run(f"{student} --output_model_path start --epochs_num 0")
    start, teacher = read_checkpoint("start").tensors, read_checkpoint("tuned").tensors
    assert not any(".transformer.1." in name for name in start)
    assert all(torch.equal(start[name], teacher[name.replace("transformer.0.", "transformer.1.")]) for name in start)
    # With all the weight on the teacher, wrong labels teach nothing.
    space.write("chat.jsonl", jsonl({"messages": turns(row["prompt"], row["rejected"])} for row in preferences()))
    space.run(f"{student} --output_model_path student --epochs_num 20 --dev_fraction 0")
    assert tencentpretrain.load("student").chat("red").startswith("green")


@pytest.mark.parametrize(("processor", "config"), [("lm", "gpt2/tiny"), ("mlm", "bert/tiny")])
def test_a_model_that_is_its_own_teacher_has_nothing_to_learn(space, processor, config):
    space.dataset(processor)
    space.config(config, dropout=0, data_processor=processor, target=[processor])
    space.run("pretrain --config_path config.json --output_model_path teacher --total_steps 5 --learning_rate 1e-2")
    line = "pretrain --teacher_model_path teacher-5 --teacher_weight 1 --total_steps 1 --split 9,1"
    space.run(f"{line} --output_model_path same --teacher_layers 0 1")
    space.run(f"{line} --output_model_path other --config_path config.json")
    assert space.metrics("same", "train")[0]["loss"] == pytest.approx(0, abs=1e-5)
    assert space.metrics("other", "train")[0]["loss"] > 0.01
    assert space.metrics("same", "valid")[0]["loss"] > 1  # Validation goes by the labels alone.


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--pretrained_model_path tuned --teacher_model_path base", "needs the student's vocabulary, but it has"),
        ("--teacher_model_path tuned --teacher_layers 2", "its layers are 0 to 1"),
        ("--pretrained_model_path tuned --teacher_layers 0", "takes the student from --teacher_model_path"),
        ("", "needs a causal language model"),
    ],
)
def test_refusals(space, flags, cause):
    assert cause in space.error(f"{CHAT} {flags} --output_model_path out")


def test_a_teacher_of_the_same_size_with_other_tokens_is_refused(space):
    save_model("other", markers=("<a>", "<b>"))
    save_model("another", markers=("<a>", "<c>"))
    space.write("plain.jinja", "{% for m in messages %}{{ m.content }}<a>{% endfor %}")
    line = f"{CHAT} --pretrained_model_path other --teacher_model_path another --chat_template_path plain.jinja"
    assert "its id 3 is '<c>', not '<b>'" in space.error(f"{line} --output_model_path out")


@takes_long
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3", "tensor"])
@pytest.mark.parametrize("task", ["chat", "dpo", "student"])
def test_two_ranks_equal_one_process(on_ranks, task, engine):
    space, results = on_ranks
    result = results[f"{task}_{engine}"]
    if (task, engine) == ("student", "tensor"):
        assert "does not work with tensor or pipeline parallelism" in result.log
        return
    assert result.code == 0, result.log
    space.assert_same_weights(f"{task}_{engine}", task, atol=5e-5)
    for row, expected in zip(*(space.metrics(name) for name in (f"{task}_{engine}", task)), strict=True):
        assert row["loss"] == pytest.approx(expected["loss"], abs=1e-4)


@pytest.fixture(scope="module")
def on_ranks(trained, tmp_path_factory):
    pytest.importorskip("deepspeed")
    space, lines = Workspace(tmp_path_factory.mktemp("ranks")), {}
    shutil.copytree(trained[0], space.folder, dirs_exist_ok=True)
    space.write("zero3.json", json.dumps({"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}))
    engines = {"ddp": "", "fsdp": "--fsdp", "zero3": "--deepspeed --deepspeed_config zero3.json"}
    engines["tensor"] = "--tensor_model_parallel_size 2 --accumulation_steps 2"
    tasks = {"chat": FROM_BASE, "dpo": FROM_TUNED, "student": STUDENT}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(space.folder)
        for task, line in tasks.items():
            line += " --epochs_num 1 --learning_rate 1e-4 --adam_eps 1e-5 --precision fp32 --report_steps 1000"
            space.run(f"{line} --accumulation_steps 2 --output_model_path {task}")
            lines |= {
                f"{task}_{name}": f"{line} {own} --output_model_path {task}_{name}" for name, own in engines.items()
            }
    return space, space.run_on_ranks(lines, 2)
