"""Without --config_path, the dataset's processor picks the config."""

import pytest
import torch

from tencentpretrain.objectives import str2objective
from tests.data.test_megatron_files import TOY, write_pair
from tests.support import plan_for


@pytest.mark.parametrize("processor", str2objective)
def test_the_required_flags_are_enough(space, processor):
    space.dataset(processor)
    plan = plan_for("--vqgan_model_path vq" if str2objective[processor].dataset.has_image_codes else "")
    with torch.device("meta"):
        assert plan.model().config.target == str2objective[processor].trainer.targets


def test_flags_change_it_and_a_resumed_run_keeps_it(space):
    space.dataset("lm", name="lm.pt")
    small = "--layers_num 1 --hidden_size 24 --emb_size 24 --feedforward_size 8 --total_steps 2"
    assert (
        "takes gpt2" in space.run(f"pretrain --data-path 1 lm.pt --output_model_path out {small} --stop_at_step 1").log
    )
    assert "takes" not in space.run("pretrain --output_model_path out --resume").log
    config = space.weights("out-2")._metadata["tencentpretrain"]["config"]
    assert (config["mask"], config["layers_num"], config["max_seq_length"]) == ("causal", 1, 1024)


def test_a_flag_names_the_processor_of_files_that_do_not(space):
    space.vocabulary()
    write_pair(space, "toy", TOY)
    assert plan_for("--data-path toy --vocab_path vocab.txt --data_processor lm").model_config.mask == "causal"
    assert plan_for("--data-path toy --vocab_path vocab.txt").model_config.target == ("mlm", "sp")


@pytest.mark.parametrize(
    ("processor", "flags"), [("albert", ""), ("mlm", ""), ("lm", "--target lm --mask causal"), ("cls", "--target cls")]
)
def test_commands_that_worked_with_berts_config_still_have_it(space, processor, flags):
    space.dataset(processor)
    assert plan_for(flags).model_config == plan_for(f"{flags} --config_path bert/base").model_config
