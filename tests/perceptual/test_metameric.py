import numpy as np
import pytest
import torch
from support import load_sample_image

from stegacli.perceptual.metameric import MetamericLoss


def load_cover_batch(size):
    return torch.tensor(np.array(load_sample_image("astronaut.png", size))).permute(2, 0, 1)[None] / 255


def generate_noise(shape, seed=0):
    return 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("size", "gaze"), [((256, 256), (0.5, 0.5)), ((384, 256), (0.2, 0.7))])
@pytest.mark.parametrize("is_periphery_only", [False, True])
def test_loss_matches_odak_within_two_percent(size, gaze, is_periphery_only):
    # Importing odak writes a log file, so it must follow the change to the temporary directory.
    from odak.learn.perception import MetamericLoss as OdakMetamericLoss

    cover = load_cover_batch(size)
    loss = MetamericLoss(cover, [gaze])
    noise = generate_noise(cover.shape)
    if is_periphery_only:
        noise *= loss.fovea < 1e-3
    expected = OdakMetamericLoss()(cover + noise, cover, list(gaze)).item()
    assert loss(cover + noise).item() == pytest.approx(expected, rel=0.02)


def test_batch_loss_equals_per_image_losses_at_odd_size():
    cover = load_cover_batch((101, 75))
    covers = torch.cat([cover, cover.flip(3)])
    noisy_images = covers + torch.cat([generate_noise(cover.shape), 3 * generate_noise(cover.shape, seed=1)])
    expected = [MetamericLoss(covers[index, None])(noisy_images[index, None]).item() for index in range(2)]
    batch_loss = MetamericLoss(covers)
    assert batch_loss(noisy_images).tolist() == pytest.approx(expected, rel=1e-4)
    assert batch_loss(covers).tolist() == [0, 0]


def test_fovea_mask_peaks_at_every_gaze():
    fovea_mask = MetamericLoss(load_cover_batch((256, 256)), [(0.1, 0.1), (0.9, 0.9)]).fovea[0, 0]
    assert fovea_mask[25, 25] == 1
    assert fovea_mask[230, 230] == 1
    assert fovea_mask[25, 230] < 0.01
