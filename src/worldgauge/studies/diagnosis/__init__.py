"""Why a model fails: competing explanations, each tested by an intervention.

`steps` and `branches` record what the model said and what happened, and `games` plays whole episodes. The
modules beside them turn those records into `Effect`s, and `explaining` turns the effects into explanations.
"""
