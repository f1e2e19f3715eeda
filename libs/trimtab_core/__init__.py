"""What the SDK, the CLI and the services all use. Importing the package itself loads nothing."""
