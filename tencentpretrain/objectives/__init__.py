"""Pre-training objectives. Each file holds a dataset builder, a data loader and a Trainer; this table names them."""

from tencentpretrain.objectives import (
    bart,
    beit,
    bert,
    bilm,
    clip,
    cls,
    dalle,
    gsg,
    ict,
    lm,
    media,
    mlm,
    mt,
    prefixlm,
    s2t,
    sft,
    t5,
    vilt,
    vit,
)
from tencentpretrain.objectives.base import CorpusLoader, DatasetBuilder, Objective, PretrainTrainer
from tencentpretrain.registry import Registry

__all__ = ["CorpusLoader", "DatasetBuilder", "Objective", "PretrainTrainer", "str2objective"]

str2objective: Registry[Objective] = Registry(
    "data_processor",
    {
        "bert": Objective(bert.BertDataset, bert.BertDataLoader, bert.BertTrainer),
        "albert": Objective(bert.AlbertDataset, bert.AlbertDataLoader, bert.BertTrainer),
        "mlm": Objective(mlm.MlmDataset, mlm.MlmDataLoader, mlm.MlmTrainer),
        "lm": Objective(lm.LmDataset, lm.LmDataLoader, lm.LmTrainer, "gpt2"),
        "llm_pretrain": Objective(lm.LlmPretrainDataset, lm.LmDataLoader, lm.LmTrainer, "gpt2"),
        "llm_sft": Objective(sft.SftDataset, sft.SftDataLoader, sft.SftTrainer, "gpt2"),
        "bilm": Objective(bilm.BilmDataset, bilm.BilmDataLoader, bilm.BilmTrainer, "rnn/bilstm"),
        "prefixlm": Objective(prefixlm.PrefixlmDataset, prefixlm.PrefixlmDataLoader, prefixlm.PrefixlmTrainer, "gpt2"),
        "mt": Objective(mt.MtDataset, mt.MtDataLoader, mt.Seq2seqTrainer, "transformer/base"),
        "t5": Objective(t5.T5Dataset, t5.T5DataLoader, mt.Seq2seqTrainer, "t5/base"),
        "gsg": Objective(gsg.GsgDataset, mt.MtDataLoader, mt.Seq2seqTrainer, "pegasus/base"),
        "bart": Objective(bart.BartDataset, bart.BartDataLoader, mt.Seq2seqTrainer, "bart/base"),
        "cls": Objective(cls.ClsDataset, cls.ClsDataLoader, cls.ClsTrainer),
        "cls_mlm": Objective(cls.ClsMlmDataset, cls.ClsMlmDataLoader, cls.ClsMlmTrainer),
        "ict": Objective(ict.IctDataset, ict.IctDataLoader, ict.IctTrainer, "ict/base"),
        "vit": Objective(vit.VitDataset, vit.VitDataLoader, vit.VitTrainer, "vit/base-16-224"),
        "beit": Objective(beit.BeitDataset, beit.BeitDataLoader, beit.BeitTrainer, "beit/tiny"),
        "vilt": Objective(vilt.ViltDataset, vilt.ViltDataLoader, vilt.ViltTrainer, "vilt/base"),
        "clip": Objective(media.MediaDataset, clip.ClipDataLoader, clip.ClipTrainer, "clip/base-32"),
        "dalle": Objective(dalle.DalleDataset, dalle.DalleDataLoader, prefixlm.PrefixlmTrainer, "dall-e/tiny"),
        "s2t": Objective(s2t.S2tDataset, s2t.S2tDataLoader, s2t.S2tTrainer, "s2t/small"),
    },
)
