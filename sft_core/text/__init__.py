"""From examples to token ids, and the spans of them to train on.

`steps` takes each row that the balance step has kept through these modules:

    rendering   has the objective write its turns, and the model's chat_template their text
    encoding    makes its ids, and the spans of them that carry the loss
    token_rows  stores those for the trainer, and for scoring
"""
