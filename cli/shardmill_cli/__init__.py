"""The shardmill command. Nothing here is a library interface."""
