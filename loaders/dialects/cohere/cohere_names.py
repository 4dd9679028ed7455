"""Cohere Transcribe's tensors: our name, then the hub folder's and transcribe.cpp's."""

from refzoo.loaders.tables import Table

NO_ENCODER = "a model loaded with encoder=False cannot be saved"
Rows = dict[str, tuple[str, str]]


def _within(prefixes: tuple[str, str, str], rows: Rows) -> Rows:
    return {prefixes[0] + ours: (prefixes[1] + hub, prefixes[2] + cpp) for ours, (hub, cpp) in rows.items()}


_ENCODER_LAYER: Rows = {
    "norm_feed_forward1": ("norm_feed_forward1", "norm_ff1"),
    "feed_forward1.linear1": ("feed_forward1.linear1", "ff1.linear1"),
    "feed_forward1.linear2": ("feed_forward1.linear2", "ff1.linear2"),
    "norm_self_att": ("norm_self_att", "norm_attn"),
    "self_attn.q_proj": ("self_attn.linear_q", "attn.linear_q"),
    "self_attn.k_proj": ("self_attn.linear_k", "attn.linear_k"),
    "self_attn.v_proj": ("self_attn.linear_v", "attn.linear_v"),
    "self_attn.o_proj": ("self_attn.linear_out", "attn.linear_out"),
    "self_attn.relative_k_proj": ("self_attn.linear_pos", "attn.linear_pos"),
    "self_attn.bias_u": ("self_attn.pos_bias_u", "attn.pos_bias_u"),
    "self_attn.bias_v": ("self_attn.pos_bias_v", "attn.pos_bias_v"),
    "norm_conv": ("norm_conv", "norm_conv"),
    "conv.pointwise_conv1": ("conv.pointwise_conv1", "conv.pointwise1"),
    "conv.depthwise_conv": ("conv.depthwise_conv", "conv.depthwise"),
    "conv.norm": ("conv.batch_norm", "conv.bn"),
    "conv.pointwise_conv2": ("conv.pointwise_conv2", "conv.pointwise2"),
    "norm_feed_forward2": ("norm_feed_forward2", "norm_ff2"),
    "feed_forward2.linear1": ("feed_forward2.linear1", "ff2.linear1"),
    "feed_forward2.linear2": ("feed_forward2.linear2", "ff2.linear2"),
    "norm_out": ("norm_out", "norm_out"),
}
_ATTENTION: Rows = {
    "q_proj": ("query_net", "q"),
    "k_proj": ("key_net", "k"),
    "v_proj": ("value_net", "v"),
    "o_proj": ("out_projection", "out"),
}
_DECODER_LAYER: Rows = {
    "input_layernorm": ("layer_norm_1", "norm_self"),
    **_within(("self_attn.", "first_sub_layer.", "self_attn."), _ATTENTION),
    "post_attention_layernorm": ("layer_norm_2", "norm_cross"),
    **_within(("encoder_attn.", "second_sub_layer.", "cross_attn."), _ATTENTION),
    "final_layernorm": ("layer_norm_3", "norm_ff"),
    "mlp.fc1": ("third_sub_layer.dense_in", "ff.dense_in"),
    "mlp.fc2": ("third_sub_layer.dense_out", "ff.dense_out"),
}
_EMBEDDING: Rows = {
    "embed_tokens": ("token_embedding", "token"),
    "pos_emb.weight": ("position_embedding.pos_enc", "pos_enc"),
    "embedding_layernorm": ("layer_norm", "norm"),
}
_ALL: Rows = {
    "model.encoder.subsampling.layers.{}": ("encoder.pre_encode.conv.{}", "enc.pre_encode.conv.{}"),
    "model.encoder.subsampling.linear": ("encoder.pre_encode.out", "enc.pre_encode.out"),
    **_within(("model.encoder.layers.{}.", "encoder.layers.{}.", "enc.blocks.{}."), _ENCODER_LAYER),
    "model.decoder.proj": ("encoder_decoder_proj", "enc_dec_proj"),
    **_within(("model.decoder.", "transf_decoder._embedding.", "dec.embed."), _EMBEDDING),
    **_within(("model.decoder.layers.{}.", "transf_decoder._decoder.layers.{}.", "dec.blocks.{}."), _DECODER_LAYER),
    "model.decoder.norm": ("transf_decoder._decoder.final_layer_norm", "dec.final_norm"),
    "proj_out": ("log_softmax.mlp.layer0", "head"),
}

HUB = Table({ours: hub for ours, (hub, _) in _ALL.items()})
TRANSCRIBE_CPP = Table({ours: cpp for ours, (_, cpp) in _ALL.items()})
