"""From users' files to batches.

corpus files -> corpus.Corpus -> a DatasetBuilder -> store.DatasetWriter      (preprocess.py)
store.Dataset or legacy.LegacyDataset -> order.Order -> a DataLoader -> Batch  (pretrain.py)
table.read_table -> a Task -> order.Order -> a DataLoader -> Batch             (fine-tuning)
"""
