"""The engines that a sweep drives: servers over HTTP, and the embedded one."""
