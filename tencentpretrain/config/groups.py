"""The groups of settings that several commands share."""

from tencentpretrain.config import budget, chat, data, inactive, model, parallel, run, tasks, tools
from tencentpretrain.config.options import Config
from tencentpretrain.config.retrieval import PrefixConfig, TowerConfig

Kinds = tuple[type[Config], ...]

MODEL = (model.ModelConfig, inactive.InactiveModelConfig)
TOKENIZER = (data.TokenizerConfig, data.ImageTokenizerConfig)
CORPUS = (data.CorpusConfig, data.ReadingConfig)
EXAMPLES = (data.DataConfig, *TOKENIZER, data.TargetTokenizerConfig)

PREPROCESS = (data.PreprocessConfig, *CORPUS, data.FolderConfig, *EXAMPLES)
_UNTAUGHT = (run.PretrainConfig, run.OptimConfig, parallel.ParallelConfig, data.FolderConfig, *EXAMPLES, *MODEL)
PRETRAIN = (*_UNTAUGHT, chat.TeacherConfig)
TUNING = (run.OptimConfig, tasks.AdversaryConfig, parallel.ParallelConfig, data.ReadingConfig, *TOKENIZER, *MODEL)
FINETUNE = (run.FinetuneConfig, *TUNING)
PREDICT = (run.PredictConfig, data.ReadingConfig, data.EmptyRowsConfig, *TOKENIZER, *MODEL)
RUN_MODEL = (tools.LoadConfig, data.EncodingConfig, *TOKENIZER, *MODEL)
RETRIEVER = (TowerConfig, PrefixConfig, data.ReadingConfig, *TOKENIZER, *MODEL)
TUNE_RETRIEVER = (tasks.RetrieverConfig, PrefixConfig, *TUNING)
BUILD_VOCAB = (data.VocabularyConfig, *CORPUS)
EXPORT = (tools.ExportConfig, run.ModelRunConfig, *TOKENIZER, *MODEL)
TRAIN = (budget.BudgetConfig, *CORPUS, *_UNTAUGHT, data.PreprocessConfig)
