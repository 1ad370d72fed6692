"""The table `focus`, as CSV, against the rules of FOCUS 1.4 for each of its columns."""

import csv
import io
import json
import re
import shutil
from decimal import Decimal

import pytest

import gputally
from gputally.cli.main import run
from gputally.render.data import as_csv
from tests.collect.world import job
from tests.labs.web import alone_in
from tests.statements.conftest import Site

COSTS = "BilledCost EffectiveCost ListCost ContractedCost".split()
TIMES = "BillingPeriodStart BillingPeriodEnd ChargePeriodStart ChargePeriodEnd".split()
NEVER_NULL = [
    *COSTS,
    *TIMES,
    *"BillingCurrency BillingAccountId BillingAccountName ChargeCategory ChargeDescription".split(),
    *"ServiceCategory ServiceName InvoiceIssuerName ServiceProviderName HostProviderName".split(),
]
MANDATORY = [*NEVER_NULL, "ChargeClass", "PricingQuantity", "PricingUnit"]
OF_A_SKU = (
    "PricingQuantity PricingUnit ConsumedQuantity ConsumedUnit ListUnitPrice ContractedUnitPrice "
    "SkuId SkuMeter SkuPriceDetails"
).split()
CONDITIONAL = [*OF_A_SKU, "SkuPriceId", "SubAccountId", "SubAccountName"]
NUMBERS = [*COSTS, "PricingQuantity", "ConsumedQuantity", "ListUnitPrice", "ContractedUnitPrice"]
OPTIONS = (
    "currency: eur\nspread-costs: free\nstatements: {credit: suspended, issuer: Research IT}\n"
)


@pytest.fixture(scope="module")
def june(collected, tmp_path_factory):
    """Usage, credits, spread cost and corrections, with a second's use and an unpriced model."""
    folder = tmp_path_factory.mktemp("focus")
    store, config = str(shutil.copy(collected, folder)), folder / "site.yaml"
    config.write_text(OPTIONS + "prices: {a100: 0.333, h100: 4}")
    with alone_in(folder):
        options = ["--store", store, "--config", str(config)]
        assert run(["statement", "--month", "2026-05", "--close", *options]) == 0
        Site().report_late(store, job(30, 100, 100 + 1 / 3600, owner=None, group=None))
        config.write_text(OPTIONS + "prices: {a100: 0.7777}")
        result = gputally.statement(month="2026-06", store=store, config=config)
    [table] = [each for each in result._report.tables if each.name == "focus"]
    rows = list(csv.DictReader(io.StringIO(as_csv(table))))
    assert {(row["ChargeCategory"], row["ChargeClass"]) for row in rows} == {
        *(("Usage", ""), ("Adjustment", "")),
        *((each, "Correction") for each in ("Usage", "Credit", "Adjustment")),
    }
    return rows, result


@pytest.fixture
def rows(june):
    return june[0]


def test_it_has_the_mandatory_columns_and_marks_its_own(rows):
    assert len(MANDATORY) == 21
    assert {name for name in rows[0] if not name.startswith("x_")} == {*MANDATORY, *CONDITIONAL}
    assert all(re.fullmatch("(x_)?([A-Z][a-z]+)+", name) for name in rows[0])


@pytest.mark.parametrize("column", NEVER_NULL)
def test_a_column_is_never_null(rows, column):
    assert all(row[column] for row in rows)


@pytest.mark.parametrize("column", NUMBERS)
def test_a_number_is_plain(rows, column):
    assert all(re.fullmatch(r"(-?\d+(\.\d+)?(E-?\d+)?)?", row[column]) for row in rows)


@pytest.mark.parametrize("column", OF_A_SKU)
def test_quantities_and_prices_go_with_usage_and_a_sku_price(rows, column):
    for row in rows:
        assert bool(row[column]) == bool(row["SkuPriceId"]) == (row["ChargeCategory"] == "Usage")


@pytest.mark.parametrize("kind", ["List", "Contracted"])
def test_a_cost_is_its_unit_price_times_the_quantity(rows, kind):
    for row in rows:
        if price := row[f"{kind}UnitPrice"]:
            assert Decimal(price) >= 0
            assert Decimal(row[f"{kind}Cost"]) == Decimal(price) * Decimal(row["PricingQuantity"])
        else:
            assert row[f"{kind}Cost"] == row["BilledCost"]


def test_the_billed_cost_is_the_statements_and_an_unknown_one_is_left_out(june):
    rows, result = june
    assert all(row["EffectiveCost"] == row["BilledCost"] for row in rows)
    assert sum(Decimal(row["BilledCost"]) for row in rows) == Decimal(
        str(result.totals["lines"]["cost"])
    )
    assert len(rows) == result["lines"]["cost"].count() == len(result["lines"]) - 1


def test_a_correction_is_billed_now_and_keeps_its_own_charge_period(rows):
    may, june, july = (f"2026-{month:02}-01T00:00:00Z" for month in (5, 6, 7))
    for row in rows:
        charged = [may, june] if row["ChargeClass"] else [june, july]
        assert [row[name] for name in TIMES] == [june, july, *charged]


def test_names_have_their_allowed_values(rows):
    def values(*columns):
        return {row[column] for row in rows for column in columns} - {""}

    assert values("BillingCurrency") == {"EUR"}
    assert values("PricingUnit", "ConsumedUnit") == {"GPU-Hours"}
    assert (values("ServiceCategory"), len(values("ServiceName"))) == ({"Compute"}, 1)
    assert values("InvoiceIssuerName", "ServiceProviderName", "HostProviderName") == {"Research IT"}
    assert values("BillingAccountId") == {"bio", "physics", "(unknown)"}
    assert all(bool(row["SubAccountId"]) == bool(row["SubAccountName"]) for row in rows)


def test_a_sku_price_has_one_sku_one_price_and_one_set_of_details(rows):
    names = ("SkuPriceId", "SkuId", "ListUnitPrice", "SkuPriceDetails")
    skus = {tuple(row[name] for name in names) for row in rows if row["SkuPriceId"]}
    assert len(skus) == len({each[0] for each in skus}) == 3
    assert all(key.startswith("x_") for each in skus for key in json.loads(each[-1]))


def test_service_units_are_no_currency(bill, store):
    outcome = bill(store, 5, config="prices: {a100: 2, h100: 4}\ncurrency: SU")
    assert (outcome.rows("focus"), outcome.total("lines")["cost"]) == ([], 134)
    assert "FOCUS needs a currency's code" in str(outcome.json["notes"])
