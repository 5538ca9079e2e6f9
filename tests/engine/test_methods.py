"""Each request chooses its decoding method, and requests with different ones share passes."""

from emu_gen.engine.methods.raster import Raster
from tests.engines import finish, make_engine, make_spec, tokens_of


class AllSevens(Raster):
    def accept(self, work, codes):
        super().accept(work, [7] * len(codes))


def test_a_request_brings_its_own_method(tiny):
    engine, usual = make_engine(tiny), make_spec(tiny)
    alone = tokens_of(engine, usual)
    before = engine.usage.passes
    first, second = finish(engine, usual, make_spec(tiny, method=AllSevens))
    assert first.answer.tokens == alone
    first_code = engine.runner.config.first_code
    assert {token - first_code for token in second.answer.tokens if token >= first_code} == {7}
    assert engine.usage.passes - before < first.usage.passes + second.usage.passes
