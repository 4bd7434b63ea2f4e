"""A small SAM 2 with random weights."""

SIDE = 64


def write_sam2(folder):
    import torch
    from transformers import Sam2VideoConfig, Sam2VideoModel

    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "embed_dim_per_stage": [8, 16, 32, 64],
        "blocks_per_stage": [1, 1, 1, 1],
        "global_attention_blocks": [],
    }
    config = Sam2VideoConfig(
        image_size=SIDE,
        vision_config={
            "backbone_config": backbone,
            "backbone_channel_list": [64, 32, 16, 8],
            "backbone_feature_sizes": [[SIDE // stride] * 2 for stride in (4, 8, 16)],
        },
        prompt_encoder_config={"image_size": SIDE},
        mask_decoder_config={"mlp_dim": 32, "num_hidden_layers": 1},
        memory_attention_rope_feat_sizes=[SIDE // 16] * 2,
        memory_attention_num_layers=1,
        memory_attention_feed_forward_hidden_size=32,
        memory_fuser_num_layers=1,
        memory_fuser_intermediate_dim=32,
    )
    torch.manual_seed(0)
    model = Sam2VideoModel(config)
    for parameter in model.parameters():
        if parameter.ndim > 1:  # with the usual small weights, the clicks would hardly matter
            parameter.data.normal_(std=parameter[0].numel() ** -0.5)
    model.mask_decoder.pred_obj_score_head.proj_out.bias.data.fill_(100)  # the object is always there
    model.save_pretrained(folder)
    return folder
