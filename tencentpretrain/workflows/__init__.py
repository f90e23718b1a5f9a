"""From settings to finished work: writing a dataset, pre-training and fine-tuning."""
