"""What wrapping a custom loss keeps."""

import copy
import gc
import weakref

import torch

import cylos.torch


class Model(torch.nn.Linear):
    def formula(self, a, b):
        return self.in_features * (a - b) ** 2


def test_neither_the_loss_nor_its_model_is_kept_alive():
    model, input = Model(3, 3), torch.ones(2, 3)
    loss = cylos.custom_loss(model.formula)
    model.loss = cylos.torch.wrap(loss)
    model.loss(model(input), input).backward()
    torch.func.vmap(model.loss)(input, input)
    alive = weakref.ref(model), weakref.ref(loss)
    del model, loss
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_a_copied_model_has_the_loss_that_was_traced():
    model = Model(3, 3)
    model.loss = cylos.torch.wrap(cylos.custom_loss(model.formula))
    model.in_features = 5
    assert copy.deepcopy(model).loss(torch.ones(2), torch.zeros(2)) == 3
