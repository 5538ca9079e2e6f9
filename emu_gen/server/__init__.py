"""`emu-gen serve`: the OpenAI Images API and a web page, in front of one pipeline."""
