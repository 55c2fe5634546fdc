default_scope = "occ4d"
custom_imports = dict(imports=["occ4d.plugin"])

default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50),
    checkpoint=dict(
        type="CheckpointHook",
        interval=1,
        max_keep_ckpts=3,
        save_best="strict/mIoU",
        rule="greater",
        backend_args=dict(backend="atomic"),
    ),
    checkpoint_format=dict(type="CheckpointFormatHook"),
    resume=dict(type="ResumeHook"),
    setup_check=dict(type="SetupCheckHook"),
)
env_cfg = dict(
    cudnn_benchmark=True,
    mp_cfg=dict(mp_start_method="forkserver", opencv_num_threads=0),
    dist_cfg=dict(backend="nccl"),
)
log_processor = dict(type="LogProcessor", window_size=50, by_epoch=True)
visualizer = dict(type="ForecastVisualizer", vis_backends=[dict(type="LocalVisBackend")])
log_level = "INFO"
randomness = dict(seed=1)
load_from = None
resume = False
