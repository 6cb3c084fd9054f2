from envherd._runtime.ipc.polling import Poller


def test_news_ends_the_polling_early_and_is_seldom_asked_for():
    poller = Poller()
    poller.too_long = float("inf")  # or a busy machine would end it first
    looks, questions = [], []
    assert poller.poll(lambda: bool(looks.append(0)), lambda: questions.append(0) or len(questions) == 2)
    assert 50 * len(questions) < len(looks) < len(poller.turns) / 2
    assert not poller.poll(lambda: False)
