"""Customer sentiment, read region by region."""

from typing import Literal

from pydantic import BaseModel, Field

from handrail import Agent, Gathered, step


class Review(BaseModel):
    region: str
    text: str


class Survey(BaseModel):
    product: str
    reviews: list[Review]


class RegionalReviews(BaseModel):
    product: str
    region: str
    texts: list[str]


class Mood(BaseModel):
    label: Literal["positive", "mixed", "negative"]
    theme: str = Field(description="What the reviews praise or blame most, in a few words")


class Report(BaseModel):
    status: Literal["complete", "partial"]
    score: float = Field(description="From -1 to 1; each region that answered counts once")
    regions: dict[str, Mood]
    missing: dict[str, str]


SCORES = {"positive": 1, "mixed": 0, "negative": -1}


@step
def split_by_region(survey: Survey) -> list[RegionalReviews]:
    texts: dict[str, list[str]] = {}
    for review in survey.reviews:
        texts.setdefault(review.region.strip().lower(), []).append(review.text)
    return [
        RegionalReviews(product=survey.product, region=region, texts=region_texts)
        for region, region_texts in texts.items()
    ]


read_mood = Agent(
    "read_mood",
    prompt="These are reviews of {product} from {region}. How do these customers feel?\n\n{texts}",
    input=RegionalReviews,
    output=Mood,
    max_tokens=200,
)


@step
def write_report(moods: Gathered[Mood]) -> Report:
    return Report(
        status=moods.status,
        score=round(sum(SCORES[mood.label] for mood in moods.results) / len(moods.results), 2),
        regions=dict(zip(moods.partitions, moods.results, strict=True)),
        missing={missing.partition: missing.detail for missing in moods.missing},
    )
