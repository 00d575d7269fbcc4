from plain_runs import is_traced_again_and_again
from programs import X, assert_quiet, cases, fit, small_model
from stack import tf


def python_step_number(faulty):
    scaled = tf.function(lambda x, step: x * tf.cast(step, tf.float32))
    for step in range(6):
        scaled(X, step if faulty else tf.constant(step))  # here


def rate_inside_a_dict(faulty):
    scaled = tf.function(lambda x, options: x * options["rate"])
    for epoch in range(5):
        for _ in range(4):
            scaled(X, {"rate": 0.9**epoch if faulty else tf.constant(0.9**epoch)})  # here


def growing_list(faulty):
    total = tf.function(lambda rows: tf.reduce_sum(rows), reduce_retracing=True)
    for length in range(1, 7):
        total([X] * length if faulty else tf.stack([X] * length))  # here


def new_lambda_each_time(faulty):
    apply = tf.function(lambda function, x: function(x))
    for _ in range(5):
        apply((lambda x: x + 1) if faulty else tf.abs, X)  # here


def function_made_in_the_loop(faulty):
    def double(x):
        return x * 2

    once = tf.function(double)
    for _ in range(5):
        (tf.function(double) if faulty else once)(X)  # here


test_retracing = cases(
    "retracing",
    {
        python_step_number: ["step", "6 times"],
        rate_inside_a_dict: ["options['rate']"],
        growing_list: ["rows"],
        new_lambda_each_time: ["function", "object"],
        function_made_in_the_loop: ["new tf.function"],
    },
    is_traced_again_and_again,
    confirmed=False,
)


def test_a_few_buckets_and_a_search_over_models_are_worth_their_traces():
    def program():
        total = tf.function(tf.reduce_sum)
        for call in range(40):
            total(tf.ones(2 ** (call % 4)))
        for seed in range(4):
            fit(small_model(seed=seed), epochs=1)

    assert_quiet(program)
