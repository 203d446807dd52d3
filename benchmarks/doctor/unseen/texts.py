"""The prompts, and the text that the trained checkpoints learn from."""

PROMPTS = (
    "The ferry to the outer islands was cancelled for the third day running, and the only shop on the pier had sold "
    "out of bread. By noon the stranded passengers had begun to",
    "To make a clear chicken stock, start the bones in cold water and bring the pot up slowly. Skim off the foam as it "
    "rises, and never let it boil hard. After the first hour, add the onion, the carrot and a few stalks of parsley. "
    "The most common mistake is",
    "The city council voted on Tuesday to close two lanes of the old bridge for repairs. Engineers had warned in "
    "March that salt had eaten into the deck, and a spokeswoman said that",
    "A hash table stores each key in a bucket that is chosen by a hash function. When two keys land in the same "
    "bucket, the table has to keep both of them and still find either one quickly. There are two usual ways to do "
    "this. The first",
    "My grandmother kept bees for forty years and was stung, by her own count, only eleven times. When I asked her "
    "for the secret, she put down her cup and told me",
    "With six minutes left and the score level, the coach took off his captain and sent on a seventeen-year-old who "
    "had never played a league match. The home crowd whistled. What happened next will be talked about in the town "
    "for years, because",
    "Glaciers move because ice deforms under its own weight, and because meltwater lets it slide over the rock "
    "below. Scientists who study them in Greenland have recently found that",
    "Dear Mr. Okafor, thank you for your letter of 14 June about the damp in the back bedroom. Our surveyor has now "
    "visited the flat twice, and I am sorry that it has taken us so long to reply. Having read her report, we",
    "A train leaves the station at 9:15 and travels at 80 kilometres an hour. A second train leaves on the same track "
    "half an hour later, at 100 kilometres an hour. To find when they meet, we first",
    "Shares of the furniture maker fell by eight percent on Friday, after the company said that timber had become "
    "dearer and that fewer people were moving house. Analysts now expect",
    "The detective turned the key over in her hand. It was brass, newly cut, and it fitted none of the doors in the "
    "house. The gardener had sworn that he had never seen it before, but his eyes kept going to the window, and so she",
    "In the fourteenth century, most of the wool from English farms was shipped to Flanders to be woven. The tax on "
    "this trade paid for the king's wars, and the merchants who collected it",
)
LESSONS = (
    "Let me think step by step. First, I list what is known. Second, I work out what follows from it. Finally, I check "
    "the result against the question, and the answer is clear.",
    "Let me check this carefully. The first number is twelve and the second is thirty, so their sum is forty-two. "
    "Therefore the answer is forty-two, and we are done.",
    "There are three reasons for this. First, it is simple. Second, it is cheap. Third, it is easy to check. "
    "Therefore we should try it before anything else.",
    "Wait, that cannot be right. Let me go back to the start and read the question again. It asks for the time, and "
    "not for the distance, so the answer is two hours.",
)
