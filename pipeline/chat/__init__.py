"""Conversations: read them, render them with a chat template, and find the tokens to train on."""
