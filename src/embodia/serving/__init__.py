"""This package serves a policy to robots and other clients, over openpi's websocket protocol."""
