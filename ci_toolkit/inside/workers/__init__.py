"""pytest's side of a spread lane: the plugins of the controller and of the workers."""
