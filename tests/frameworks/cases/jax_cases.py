import os
import pickle
import threading
from functools import partial

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import jax
import jax.numpy as jnp
import numpy as np
import optax
from recording import current_probe, has_phase, modes, numbers, open_blocks, run_cases, work


def parameters():
    return {"w": jnp.ones((16, 8)), "b": jnp.zeros(8)}


def batch(size=4):
    return np.ones((size, 16), "float32")


def loss(p, x):
    return jnp.mean((x @ p["w"] + p["b"]) ** 2)


def descend(p, gradients):
    return jax.tree.map(lambda a, g: a - 0.01 * g, p, gradients)


def update(p, x):
    return descend(p, jax.grad(loss)(p, x))


def train(step, count=5):
    p = parameters()
    for _ in range(count):
        p = step(p, batch())
    return p


def case_work_follows_the_batch():
    step, p = jax.jit(update), parameters()
    for size in (4, 4, 4, 8, 4):
        p = step(p, x=batch(size))
    assert work()[1:] == [64, 64, 128, 64], work()


def case_a_batch_with_the_shape_of_a_parameter_is_work():
    step, p = jax.jit(update), {"w": jnp.ones((16, 16)), "b": jnp.zeros(16)}
    for _ in range(3):
        p = step(p, batch(16))
    assert work()[1:] == [256, 256], work()


def case_a_function_that_is_compiled_anew_makes_steps():
    train(lambda p, x: jax.jit(lambda p, x: update(p, x))(p, x))
    assert numbers() == [1, 2, 3, 4, 5]
    assert has_phase("compilation")


def case_separate_gradient_and_update_make_one_step():
    gradient, apply = jax.jit(jax.grad(loss)), jax.jit(descend)
    train(lambda p, x: apply(p, gradient(p, x)))
    assert numbers() == [1, 2, 3, 4, 5]
    assert set(work()[2:]) == {64}, work()
    assert not has_phase("evaluation")


def case_separate_gradient_and_adam_make_one_step():
    adam, p = optax.adam(0.1), parameters()
    gradient, apply, state = jax.jit(jax.grad(loss)), jax.jit(adam.update), adam.init(p)
    for _ in range(5):
        changes, state = apply(gradient(p, batch()), state)
        p = optax.apply_updates(p, changes)
    assert numbers() == [1, 2, 3, 4, 5], numbers()
    assert set(work()[2:]) == {64}, work()


def case_parameters_and_batch_in_one_argument():
    step, measure = jax.jit(lambda both: update(*both)), jax.jit(lambda both: loss(*both))
    measure((train(lambda p, x: step((p, x))), batch()))
    assert work()[1:] == [64] * 4, work()
    assert has_phase("evaluation")


def case_helpers_make_no_steps():
    step, scale, p = jax.jit(update), jax.jit(lambda x: x / 2), parameters()
    data = [scale(batch(100)) for _ in range(5)]
    for x in data:
        p = step(p, scale(scale(x)))
    assert numbers() == [1, 2, 3, 4, 5], numbers()
    assert not has_phase("evaluation")


def case_evaluation_ends_when_training_goes_on():
    step, measure = jax.jit(update), jax.jit(loss)
    p = train(step)
    measure(p, batch(1000))
    assert "evaluation" in open_blocks()
    step(p, batch())
    assert "evaluation" not in open_blocks()
    assert work()[1:] == [64] * 5, work()


def case_a_teacher_is_no_evaluation():
    step, teach = jax.jit(update), jax.jit(lambda p, x: x + loss(p, x))
    teacher = parameters()
    train(lambda p, x: step(p, teach(teacher, x)))
    assert numbers() == [1, 2, 3, 4, 5]
    assert not has_phase("evaluation")


def case_inference_beside_an_unused_function_still_makes_steps():
    jax.jit(update)
    predict, p = jax.jit(loss), parameters()
    for _ in range(110):
        predict(p, batch())
    assert numbers()[-1] == 110
    assert work()[-1] == 64


def case_inference_that_returns_the_shape_of_its_batch():
    denoise, p = jax.jit(lambda p, x: x * loss(p, x)), parameters()
    for _ in range(4):
        denoise(p, batch())
    assert numbers() == [1, 2, 3, 4]
    assert work()[-1] == 64


def case_calls_within_transformations_make_no_steps():
    compiled, p = jax.jit(loss), parameters()
    for _ in range(3):
        jax.grad(compiled)(p, batch())
        jax.vmap(compiled, (None, 0))(p, batch())
        jnp.where(batch() > 0, 1, 2)
    assert numbers() == []


def case_calls_in_a_loading_thread_make_no_steps():
    step, scale = jax.jit(update), jax.jit(lambda x: x / 2)
    loader = threading.Thread(target=lambda: [scale(batch()) for _ in range(200)])
    train(step, 2)
    loader.start()
    loader.join()
    assert numbers() == [1, 2]


def case_pmap():
    step = jax.pmap(update)
    p = jax.tree.map(lambda a: jnp.stack([a, a]), parameters())
    for _ in range(3):
        p = step(p, np.stack([batch(), batch()]))
    assert numbers() == [1, 2, 3]
    assert work()[1:] == [128, 128], work()
    assert step.lower(p, np.stack([batch(), batch()]))


def case_methods_and_decorator_factories():
    class Trainer:
        @partial(jax.jit, static_argnums=0)
        def step(self, p, x):
            return update(p, x)

        @staticmethod
        @jax.jit(inline=True)
        def measure(p, x):
            return loss(p, x)

    trainer = Trainer()
    trainer.measure(train(trainer.step, 3), batch())
    assert numbers() == [1, 2, 3]
    assert has_phase("evaluation")


def case_a_pickle_holds_nothing_of_ours():
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return "compiled" if type(value).__name__ == "PjitFunction" else None

    with open("saved", "w+b") as file:  # noqa: PTH123
        Pickler(file).dump(jax.jit(loss))
        file.seek(0)
        saved = file.read()
    assert b"compiled" in saved
    assert b"trimtab" not in saved


def case_an_exception_closes_the_pass():
    step = jax.jit(update)
    p = train(step, 3)
    try:
        step(p, np.ones(3))
    except TypeError:
        assert open_blocks() == ("step",), open_blocks()
    step(p, batch())
    assert numbers() == [1, 2, 3, 4]


def case_the_device_check_survives_donated_and_deleted_buffers():
    step, done = jax.jit(update, donate_argnums=0), threading.Event()
    p = train(step, 2)
    is_busy = current_probe().sampler.is_device_busy

    def poll():
        while not done.is_set():
            is_busy()

    poller = threading.Thread(target=poll)
    poller.start()
    for _ in range(200):
        p = step(p, batch())
    done.set()
    poller.join()
    jax.block_until_ready(p)
    assert not is_busy()
    jax.tree.map(lambda a: a.delete(), p)
    assert not is_busy()


def case_debug_modes():
    jax.config.update("jax_debug_nans", True)
    assert modes() == {"jax_debug_nans": None}
    jax.config.update("jax_debug_nans", False)
    inner = jax.jit(loss)
    with jax.disable_jit():
        train(jax.jit(lambda p, x: update(p, x + inner(p, x))), 3)
    assert modes() == {"jax_debug_nans": 1, "jax_disable_jit": None}
    assert numbers() == [1, 2, 3]


run_cases(globals())
