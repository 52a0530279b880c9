"""What any training program needs: checks, files, messages, yardsticks and figures.

The main file enters through `api.Support`, and hands over its own definitions: see `method`.
"""
