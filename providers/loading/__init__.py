"""From flags to a loaded stock renderer: the environment, the platform and the configuration."""
