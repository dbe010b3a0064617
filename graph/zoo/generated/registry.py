"""Lists the generators by the names that recipes store."""

from . import (
    audio,
    control,
    dense_prediction,
    geometry,
    imaging,
    scientific,
    search_spaces,
    speech,
    synthesis,
    text,
    warping,
)
from .message_passing import graph_network
from .mlp import mlp
from .quantisation_aware import quantisation_aware
from .random_cnn import random_cnn
from .random_dag import random_dag
from .random_transformer import random_transformer
from .recommendation import recommender
from .records import Generator
from .recurrent import recurrent
from .time_series import forecaster
from .video import video

_PIXELS = (64, 96, 128, 160, 192, 224, 256, 288, 320, 384)
_SEARCH_PIXELS = (128, 160, 192, 224, 256)
_DENSE_PIXELS = (128, 192, 256, 320, 384, 512, 640)
_TOKENS = (16, 32, 64, 77, 128, 200, 256, 384, 512, 1024)

GENERATORS: dict[str, Generator] = {
    "inverted_residual": Generator(search_spaces.inverted_residual, _SEARCH_PIXELS, classifier=True),
    "pruned_resnet": Generator(search_spaces.pruned_resnet, _SEARCH_PIXELS, classifier=True),
    "widely_pruned_resnet": Generator(search_spaces.widely_pruned_resnet, _SEARCH_PIXELS, classifier=True),
    "cell": Generator(search_spaces.cell, _SEARCH_PIXELS, classifier=True),
    "vit_space": Generator(search_spaces.vit_space, _SEARCH_PIXELS, classifier=True),
    "random_cnn": Generator(random_cnn, _PIXELS, classifier=True),
    "random_dag": Generator(random_dag, _PIXELS, classifier=True),
    "random_transformer": Generator(random_transformer, _PIXELS[2:], classifier=True),
    "unet": Generator(dense_prediction.unet, (64, 96, 128, 192, 256, 384, 512), classifier=False),
    "fpn_segmenter": Generator(dense_prediction.fpn_segmenter, _DENSE_PIXELS, classifier=False),
    "detector": Generator(dense_prediction.detector, _DENSE_PIXELS, classifier=False),
    "super_resolution": Generator(synthesis.super_resolution, (32, 48, 64, 96, 128, 180, 256), classifier=False),
    "gan": Generator(synthesis.gan, (64, 128, 256), classifier=False),
    "diffusion_unet": Generator(synthesis.diffusion_unet, (32, 48, 64, 96, 128), classifier=False),
    "vae_decoder": Generator(synthesis.vae_decoder, (8, 16, 24, 32, 48, 64), classifier=False),
    "audio_conv": Generator(audio.audio_conv, (4096, 8000, 16000, 22050, 32000, 48000), classifier=False),
    "conformer": Generator(audio.conformer, (100, 200, 300, 500, 800, 1200), classifier=False),
    "video": Generator(video, (32, 48, 64, 96, 112, 128, 160), classifier=False),
    "recurrent": Generator(recurrent, (8, 16, 32, 50, 64, 100, 128, 256), classifier=False),
    "mlp": Generator(mlp, (13, 32, 54, 100, 256, 512, 784, 1024, 3072), classifier=False),
    "text_encoder": Generator(text.text_encoder, _TOKENS[:-1], classifier=False),
    "text_decoder": Generator(text.text_decoder, _TOKENS, classifier=False),
    "recommender": Generator(recommender, (1, 8, 32, 64, 100, 256), classifier=False),
    "point_cloud": Generator(geometry.point_cloud, (256, 512, 1024, 2048, 4096), classifier=False),
    "neural_field": Generator(geometry.neural_field, (32, 64, 128, 256, 1024), classifier=False),
    "graph_network": Generator(graph_network, (24, 64, 200, 1000, 2708, 8000), classifier=False),
    "volume_unet": Generator(imaging.volume_unet, (32, 48, 64, 80, 96, 128), classifier=False),
    "restoration": Generator(imaging.restoration, (64, 96, 128, 192, 256), classifier=False),
    "forecaster": Generator(forecaster, (48, 96, 168, 336, 512), classifier=False),
    "board_game": Generator(control.board_game, (6, 8, 9, 11, 15, 19), classifier=False),
    "actor_critic": Generator(control.actor_critic, (48, 64, 72, 84, 96), classifier=False),
    "speech": Generator(speech.speech, (8000, 16000, 32000, 48000, 64000), classifier=False),
    "streaming": Generator(speech.streaming, (32, 64, 70, 128, 256), classifier=False),
    "neural_operator": Generator(scientific.neural_operator, (32, 64, 85, 96, 128, 256), classifier=False),
    "gaussian_process": Generator(scientific.gaussian_process, (64, 100, 128, 256, 512), classifier=False),
    "optical_flow": Generator(warping.optical_flow, (128, 192, 256, 320, 384), classifier=False),
    "deformable": Generator(warping.deformable, _DENSE_PIXELS, classifier=False),
    "quantisation_aware": Generator(quantisation_aware, _SEARCH_PIXELS, classifier=True),
}
