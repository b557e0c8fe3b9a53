#!/bin/sh
# Starts nothing.
exit 0
