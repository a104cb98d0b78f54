"""The process that composes the config, watches the worker and talks to MLflow. It never imports torch."""
