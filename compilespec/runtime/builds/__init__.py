"""Reads and serves a build: a folder with each job's steps and files, under one manifest."""
