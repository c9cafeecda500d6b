"""How to draw a node of each operator. A recipe takes the `Draft`, whose `op` says which operator is meant."""

RECIPES = {}  # by domain and name


def recipe(names, domain=""):
    def register(draw):
        RECIPES.update({(domain, name): draw for name in names.split()})
        return draw

    return register
