# For random weights. The settings' defaults are this recipe, so it changes none.
