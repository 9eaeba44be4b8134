"""This package exists for folders that earlier versions of `serve-env --package` wrote. See `reelrl.envs.openenv`."""
