"""Errands and its peers. Each peer is a program that reads a line of goals and writes a line of answers."""
