# What `reelrl release pack` puts in a release. docs/releases.md explains each key.
format: 1
name: reelrl-shapes
description: GRPO on image and video questions about coloured shapes, with SmolVLM2-256M.
license: apache-2.0

extra_data: [probe, probe-traces]
checkpoints: [checkpoints/sft]
pinned: core/reelrl/release/pinned.json

environments:
  trainer: {install_source: true}

steps:
  - title: Run the CPU tests
    run: make test-release
  - title: Convert the video metadata
    run: python3 tools/convert_video_metadata.py
  - title: Train
    run: .venv/bin/reelrl train commands/base.yaml model.path={model}
