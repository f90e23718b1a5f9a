"""Peak memory of an ICT step at batch 32, and at batch 1,024 with and without gradient caching. Linux only."""

import tempfile
from pathlib import Path

from common import ENGLISH, command, new_parser, report, run, watch


def main() -> None:
    parser = new_parser(__doc__, ENGLISH)
    parser.add_argument("--config_path", default="ict/tiny")
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        files = {"dataset_path": Path(folder, "dataset.pt"), "vocab_path": arguments.vocab_path}
        run(command("preprocess.py", **files, corpus_path=arguments.corpus_path, data_processor="ict"))
        files |= {"config_path": arguments.config_path, "output_model_path": Path(folder, "model")}
        for batch, chunk in ((32, 32), (1024, 32), (1024, 1024)):
            heap = watch(
                command("pretrain.py", **files, total_steps=2, batch_size=batch, contrastive_chunk_size=chunk)
            )["heaps"][0]
            rows.append(
                {
                    "batch": batch,
                    "chunk": chunk,
                    "peak_mib": heap,
                    "ratio": heap / (rows[0]["peak_mib"] if rows else heap),
                }
            )
    report({"results": rows}, {}, arguments.json)


if __name__ == "__main__":
    main()
