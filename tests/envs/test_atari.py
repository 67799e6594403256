import ale_py
import cv2
import gymnasium as gym
import numpy as np
import pytest
from ale_py import roms

import impala
from helpers import Parts, exhaustive, read_metrics, settings_for
from impala.atari.game import Atari, find_game
from impala.envs.build import make_env
from impala.storage.checkpoint import from_bytes, to_bytes

UNSUPPORTED = {"combat", "joust", "maze_craze", "warlords"}


@pytest.mark.slow
@pytest.mark.parametrize("game", ["Breakout", "SpaceInvaders", "Seaquest"])
def test_pixels_and_rewards_match_gymnasiums_wrappers(game):
    gym.register_envs(ale_py)
    ours = Atari(find_game(game))
    theirs = gym.make(f"{game}NoFrameskip-v4")
    theirs = gym.wrappers.AtariPreprocessing(theirs, noop_max=0)
    theirs = gym.wrappers.FrameStackObservation(theirs, 4)
    ours.reset(seed=1)
    theirs.reset(seed=1)
    theirs.unwrapped.ale.restoreState(ours.ale.cloneState())
    for t, action in enumerate(np.random.default_rng(0).integers(ours.action_space.n, size=400)):
        observation, *outcome, _ = ours.step(action)
        expected, *expected_outcome, _ = theirs.step(action)
        assert outcome == expected_outcome
        if outcome[1]:
            break
        if t >= 3:
            np.testing.assert_array_equal(observation.transpose(2, 0, 1), expected)
    assert t > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "game",
    [
        exhaustive(game) if number % 8 else game
        for number, game in enumerate(sorted(set(roms.get_all_rom_ids()) - UNSUPPORTED))
    ],
)
def test_every_game_goes_on_exactly_from_its_saved_state(game):
    first, second = (Atari(find_game(game), sticky_actions=0.25, max_frames=240) for _ in range(2))
    actions = np.random.default_rng(0).integers(first.action_space.n, size=90)
    first.reset(seed=1)
    second.reset(seed=2)
    for action in actions[:20]:
        first.step(action)
    second.load_state_dict(from_bytes(to_bytes(first.state_dict())))
    for action in actions[20:]:
        (ours, *outcome), (theirs, *expected) = first.step(action), second.step(action)
        assert ours in first.observation_space
        assert outcome == expected and np.array_equal(ours, theirs)
        if outcome[1] or outcome[2]:
            assert np.array_equal(first.reset()[0], second.reset()[0])


@pytest.mark.parametrize("game", ["carnival", "air_raid", "journey_escape", "pong"])
def test_shrinking_only_changed_rows_gives_the_same_pixels_at_any_screen_height(game):
    env = Atari(game)
    random, screen = np.random.default_rng(0), np.zeros(env.ale.getScreenDims(), np.uint8)
    for _ in range(100):
        for top in random.integers(len(screen), size=3):
            screen[top : top + random.integers(30)] = random.integers(256, size=160)
        expected = cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA)
        assert np.abs(env._shrink(screen).astype(int) - expected).max() <= (len(screen) != 210)


def test_sticky_actions_repeat_a_quarter_of_the_frames():
    class Recorder:
        def __getattr__(self, name):
            return getattr(ale, name)

        def act(self, action, strength):
            taken.append(action)
            return 0

    env, taken = Atari("pong", sticky_actions=0.25, full_action_space=True), []
    env.reset(seed=0)
    ale, env.ale = env.ale, Recorder()
    chosen = np.arange(3000) % 18
    for action in chosen:
        env.step(action)
    stuck = np.reshape(taken, (-1, 4)) != chosen[:, None]
    np.testing.assert_allclose(stuck.mean(0)[:2], [0.25, 0.25**2], atol=0.02)


@pytest.mark.slow
def test_noop_starts_cover_1_to_30_frames():
    env, counts = Atari("pong"), set()
    for seed in range(200):
        env.reset(seed=seed)
        counts.add(env.ale.getEpisodeFrameNumber())
    assert counts == set(range(1, 31))


@pytest.mark.slow
def test_a_lost_life_cuts_the_return_but_not_the_game():
    arrays = Parts(game_name="breakout", envs_per_actor=1, length=600).chunk().arrays
    end = int(arrays["episode_length"].nonzero()[0, 0])
    assert arrays["terminal"][: end + 1].sum() == 5
    assert not arrays["first"][1 : end + 1].any() and arrays["first"][end + 1]
    assert arrays["episode_length"][end] == end + 1
    assert arrays["episode_return"][end] == arrays["reward"][: end + 1].sum()


@pytest.mark.slow
def test_space_invaders_logs_the_raw_score_of_all_lives():
    impala.train(
        game_name="SpaceInvaders", actors=0, envs_per_actor=1, total_steps=3000, lr=0,
        replay_ratio=0, learner_threads=1, logdir="logs",
    )  # fmt: skip
    episodes = read_metrics(key="episode_return")
    assert episodes
    # An invader is worth 5 to 30 points, and one life lasts under 250 steps of random play.
    assert all(row["episode_return"] % 5 == 0 and row["episode_length"] > 250 for row in episodes)
    assert max(row["episode_return"] for row in episodes) > 60
    assert all(row["frames"] == 4 * row["step"] for row in read_metrics())


@pytest.mark.parametrize(
    ("keywords", "game", "sticky"),
    [
        ({"game_name": "space-invaders"}, "space_invaders", 0),
        ({"game_name": "MsPacman"}, "ms_pacman", 0),
        ({"env": "ALE/Pong-v5"}, "pong", 0.25),
        ({"env": "ale_py:ALE/UpNDown-v5", "sticky_actions": 0}, "up_n_down", 0),
        ({"env": "ALE/Pong"}, "pong", 0.25),
        ({"env": "ale_py:PongNoFrameskip"}, "pong", 0),
        ({"env": "gymnasium:Pong"}, "pong", 0),
        ({"env": "ALE/Pong-v5", "env_kwargs": {"repeat_action_probability": 0.1}}, "pong", 0.1),
        ({"env": "PongNoFrameskip-v4"}, "pong", 0),
        ({"env": "PongDeterministic-v4"}, "pong", 0),
        ({"env_name": "Pong-v0"}, "pong", 0.25),
        ({"env": "MultiFrameBreakout-v0"}, "breakout", 0.25),
    ],
)
def test_spellings_and_ids_take_the_atari_path(keywords, game, sticky):
    env = settings_for(**keywords).env
    assert (env.is_atari, env.game_name, env.sticky_actions) == (True, game, sticky)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--env", "Blackjack-v0"], "Blackjack-v1"),
        (["--env", "Tetris-v0"], "unknown environment"),
        (["--game_name", "freeway", "--atari_mode", 8], "freeway has no mode 8"),
        (["--game_name", "freeway", "--atari_difficulty", 2], "may be [0, 1]"),
        (["--env", "ALE/Pong", "--env_kwargs", "{mood: 1}"], "did you mean mode?"),
        (["--env", "ALE/Pong", "--env_kwargs", "{mode: 1}", "--atari_mode", 0], "contradict"),
        (["--env", "ALE/Pong", "--env_kwargs", "{obs_type: rom}"], "did you mean ram?"),
        (["--env", "CartPole-v1", "--terminal_on_life_loss", "false"], "only to Atari"),
    ],
)
def test_wrong_ids_and_variants_are_refused(cli, words, message):
    status, _, error = cli(*words, "--actors", 0, "--total_steps", 1)
    assert status == 2 and message in error


@pytest.mark.parametrize(
    ("env_id", "keywords"),
    [
        ("ALE/Freeway-v5", {"mode": 1, "difficulty": 1}),
        ("ALE/Breakout-v5", {"mode": 8, "frameskip": 3, "max_num_frames_per_episode": 200}),
        ("ALE/Breakout-v5", {"continuous": True, "continuous_action_threshold": 0.3}),
    ],
)
def test_ales_keywords_play_the_game_that_ale_plays(env_id, keywords):
    keywords = keywords | {"obs_type": "ram", "repeat_action_probability": 0.0}
    ours = make_env(settings_for(env=env_id, env_kwargs=keywords, noop_init=0).env)
    theirs = gym.make(env_id, **keywords)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space, theirs.action_space,
    )  # fmt: skip
    np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    ours.action_space.seed(0)
    for _ in range(67):
        action = ours.action_space.sample()
        np.testing.assert_equal(ours.step(action)[:4], theirs.step(action)[:4])


def test_colour_frames_are_stacked_oldest_first():
    env = Atari("freeway", obs_type="rgb")
    first, _ = env.reset(seed=0)
    expected = cv2.resize(env.render(), (84, 84), interpolation=cv2.INTER_AREA)
    np.testing.assert_array_equal(first[..., -3:], expected)
    second, third = env.step(1)[0], env.step(1)[0]
    np.testing.assert_array_equal(third[..., :-3], second[..., 3:])
    assert (third[..., -3:] != second[..., -3:]).any()


@pytest.mark.slow
def test_the_sticky_protocol_hides_lost_lives():
    parts = Parts(config="sticky", game_name="breakout", envs_per_actor=1, length=400)
    arrays = parts.chunk().arrays
    assert arrays["terminal"].any() and (arrays["terminal"] == arrays["first"][1:]).all()
    assert (parts.settings.env.sticky_actions, parts.settings.env.noop_init) == (0.25, 0)


@pytest.mark.slow
@pytest.mark.parametrize("keywords", ["{mode: 1, difficulty: 1}", "{obs_type: ram}"])
def test_ales_keywords_train(cli, keywords):
    flags = ["--actors", 0, "--envs_per_actor", 2, "--batch_size", 2, "--total_steps", 80]
    assert cli("--env", "ALE/Freeway-v5", "--env_kwargs", keywords, *flags)[0] == 0


@pytest.mark.parametrize(
    ("network", "weights"),
    [("shallow", 676_144), ("nature", 1_684_128), ("resnet", 1_089_232)],
)
def test_torsos_have_the_published_sizes(network, weights):
    parts = Parts(
        game_name="pong", network=network, lstm=True, envs_per_actor=1, length=2, batch_size=1
    )
    assert sum(weight.numel() for weight in parts.network.encoder.parameters()) == weights
    parts.learner.add(parts.chunk())
    assert parts.learner.update(0)["abs_log_rho"] < 1e-5
