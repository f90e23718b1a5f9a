"""generate_lm.py and generate_seq2seq.py."""

import logging

from tqdm import tqdm

from tencentpretrain.config import Settings
from tencentpretrain.config.tools import SamplingConfig
from tencentpretrain.data.example import in_groups
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.generation import Request, generate
from tencentpretrain.process import is_spare_rank
from tencentpretrain.tokenizers import Tokenizer
from tencentpretrain.tokenizers.loading import choose_target_tokenizer
from tencentpretrain.tools.loading import Runner

logger = logging.getLogger(__name__)

_OF_SAMPLING = ("temperature", "top_k", "top_p", "seed")


def generate_lm(settings: Settings) -> None:
    if is_spare_rank():
        return
    runner, config = Runner(settings), sampling_config(settings, "seq_length")
    model, tokenizer = runner.load(["lm"]), runner.tokenizer
    if model.decoder is not None:
        raise InputError(f"{settings['load_model_path']}: has a decoder; use generate_seq2seq.py")
    if model.encoder.sight not in (None, "causal", "causal_with_prefix"):
        raise InputError(f"{settings['load_model_path']}: does not read left to right, so it cannot continue a text")
    closing = [tokenizer.special("sep")] * (model.encoder.sight == "causal_with_prefix")
    prompts, requests = runner.lines(), list[Request]()
    for number, line in prompts:
        start = [*tokenizer.opening, *tokenizer.encode_prompt(_unescape(line)), *closing] or [tokenizer.special("cls")]
        limit = config.max_new_tokens or settings["seq_length"] - len(start)
        if "pos" in model.config.embedding:
            limit = min(limit, model.config.max_seq_length + 1 - len(start))
        if limit < 1:
            raise InputError(
                f"{settings['test_path']}:{number}: its {len(start)} tokens leave no room within --seq_length or the "
                "model's max_seq_length; --max_new_tokens lifts the former"
            )
        requests.append(Request(start, limit, number=len(requests)))
    _write(runner, tokenizer, config, [line for _, line in prompts], requests, repeats_start=True)


def generate_seq2seq(settings: Settings) -> None:
    if is_spare_rank():
        return
    runner, config = Runner(settings), sampling_config(settings, "tgt_seq_length")
    tokenizer = runner.tokenizer
    tgt_tokenizer = choose_target_tokenizer(settings, [runner.start.stored], tokenizer)
    if settings["decoder"] is None:
        raise InputError(f"{settings['load_model_path']}: has no decoder; use generate_lm.py")
    model = runner.load(["lm"], None if tgt_tokenizer is tokenizer else tgt_tokenizer)
    model.config.check_length(settings["seq_length"])
    start = tgt_tokenizer.spec.decoder_start or tgt_tokenizer.decoder_opening
    limit = config.max_new_tokens or max(1, settings["tgt_seq_length"] - len(start))
    if "pos" in model.config.tgt_embedding:
        limit = min(limit, model.config.max_seq_length + 1 - len(start))
    prompts, requests = runner.lines(), list[Request]()
    for number, line in prompts:
        source = tokenizer.frame([tokenizer.encode_prompt(_unescape(line))], settings["seq_length"])
        if source.was_cut:
            logger.warning("%s:%d: is cut at --seq_length %d", settings["test_path"], number, settings["seq_length"])
        requests.append(Request(start, limit, source.ids, len(requests)))
    _write(runner, tgt_tokenizer, config, [line for _, line in prompts], requests, repeats_start=False)


def sampling_config(settings: Settings, length: str) -> SamplingConfig:
    config = settings.build(SamplingConfig)
    if config.beam_width > 1:
        settings.mark_needless([*_OF_SAMPLING, "greedy"], "beam search does not sample")
    else:
        settings.mark_needless(["length_penalty"], "used only with --beam_width")
        settings.mark_needless(_OF_SAMPLING * config.greedy, "--greedy does not sample")
    settings.mark_needless([length] * bool(config.max_new_tokens), "--max_new_tokens wins")
    return config


def _write(
    runner: Runner,
    tokenizer: Tokenizer,
    config: SamplingConfig,
    prompts: list[str],
    requests: list[Request],
    repeats_start: bool,
) -> None:
    """Each prompt, then its text. With several prompts each takes one line, so line ends are escaped."""
    stop_ids, path = tokenizer.spec.stop_ids or [tokenizer.special("sep")], runner.settings["prediction_path"]
    bar = tqdm(total=len(requests), unit="text", disable=None, leave=False)
    with write_atomically(path) as file, runner.hardware.autocast(training=False), bar:
        for group in in_groups(requests, runner.settings["batch_size"]):
            for request, ids in zip(group, generate(runner.model, group, config, stop_ids), strict=True):
                text = tokenizer.readable([*request.start, *ids] if repeats_start else ids)
                text = text.replace("\r", "").replace("\n", "\\n") if len(prompts) > 1 else text
                file.write(f"{prompts[request.number]}\n{text}\n".encode())
            bar.update(len(group))
    logger.info("Wrote %s", path)


def _unescape(line: str) -> str:
    return line.replace("\\n", "\n")
