"""From examples to token ids, and the spans of them to train on.

`steps` takes each row that the balance step has kept through these modules:

    rendering   makes its text, with the model's chat_template, one of its turns at a time
    encoding    makes its ids, and the spans of them that carry the loss
    token_rows  stores those for the trainer, and for scoring
"""
