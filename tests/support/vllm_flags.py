"""Prints the names of all of the installed vLLM's flags."""

from tokenside.providers.loading.environment import prepare_for_rendering

if __name__ == "__main__":
    prepare_for_rendering(1)
    from tokenside.providers.loading.flags import parse_flags

    print(*vars(parse_flags(["model"])[1]))
