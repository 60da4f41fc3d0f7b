"""What runs an algorithm with nets: acting, feeding its memory, scaling, schedules, logs and the device."""
