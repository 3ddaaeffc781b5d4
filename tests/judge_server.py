"""An OpenAI-compatible chat endpoint on loopback."""

import json

from tests.json_server import json_server


def completion(content, ending="stop"):
    return 200, {}, {"choices": [{"message": {"content": content}, "finish_reason": ending}]}


def judge_server(reply):
    """`reply` takes the prediction."""

    def answer(request):
        request.prediction = json.loads(
            request.body["messages"][-1]["content"].rpartition("\nPrediction: ")[2]
        )
        return reply(request.prediction)

    return json_server(answer)
