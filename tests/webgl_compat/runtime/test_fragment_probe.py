"""The probe of a fragment backend's context, against a driver that refuses framebuffers which it claims to allow."""

import pytest

from support.fragment_plans import network_plan, network_session, skip_without_float_targets

pytest.importorskip("glinfer_webgl_compat")
FRAMEBUFFER_UNSUPPORTED = 0x8CDD


def limit_float_targets(patch, driver, count):
    """Make the driver refuse more than `count` float32 targets, as ANGLE on Metal does past 128 * count bits."""
    make, status = driver.framebuffer, driver.gl.CheckFramebufferStatus

    def framebuffer(targets, purpose):
        with pytest.MonkeyPatch.context() as during:
            is_refused = sum(target.format == "rgba32f" for target in targets) > count
            during.setattr(
                driver.gl, "CheckFramebufferStatus", (lambda _: FRAMEBUFFER_UNSUPPORTED) if is_refused else status
            )
            return make(targets, purpose)

    patch.setattr(driver, "framebuffer", framebuffer)


@pytest.mark.parametrize("accepted", [4, 3, 1])
def test_the_probe_finds_the_most_targets_that_are_accepted(fragment_backend, monkeypatch, accepted):
    from glinfer_webgl_compat._runtime.probe import probe

    skip_without_float_targets(fragment_backend)
    with network_session(fragment_backend) as session:
        device = session._context.device
        driver = device._context.driver
        if device.call(lambda: probe(driver)).render_targets <= accepted:
            pytest.skip(f"{fragment_backend} has too few render targets here")
        limit_float_targets(monkeypatch, driver, accepted)
        found = device.call(lambda: probe(driver))
        assert (found.render_targets, found.float_targets) == (accepted, True)
        network_plan(fragment_backend, limits={"render_targets": found.render_targets})
