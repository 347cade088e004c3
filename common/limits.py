"""How much one request may ask for. docs/api/limits.md lists the limits beside real use."""

MOST_HEADER_KIB = 64

# Any body. Parsing and validating hold the GIL for a time that these bound.
MOST_VALUES = 4_000_000
MOST_OBJECTS = 500_000  # strings, lists and objects, which cost far more than numbers
DEEPEST = 128

LONGEST_TEXT = 8_000_000  # characters: about two million tokens
LONGEST_NAME = 1024

MOST_CHOICES = 1024  # prompts times `n`
MOST_COPIED = 4_000_000  # the engine prepares each choice's biases, bans and stops afresh
MOST_ECHOED = 16_000_000
LONGEST_REPLY = 1_000_000  # tokens
MOST_KEPT = 3_000_000  # tokens and their alternatives, each about 250 bytes until it is sent
MOST_MESSAGES = 20_000
MOST_TOOLS = 1024
MOST_EMBEDDING_INPUTS = 2048  # as OpenAI has it
MOST_DOCUMENTS = 10_000  # to rerank
MOST_ADAPTERS = 32
MOST_ENTRIES = 256  # in the short lists: breakers, overrides, download patterns

MOST_IMAGES = 256
MOST_PIXELS = 80_000_000  # in one image: above a 64-megapixel photo, and below Pillow's warning
LONGEST_SIDE = 65_535  # as in JPEG: scaling takes dozens of bytes for each pixel of a side
MOST_PIXELS_IN_ALL = 1_000_000_000  # of those that have to be decoded
MOST_SCALED_MIB = 512  # of a request's images, as the model takes them
MOST_FETCHED_MIB = 64  # for all of a request's images
FETCH_SECONDS = 10.0
MOST_REDIRECTS = 5

MOST_BRANCHES = 64  # of a repository that is fitted
MOST_SHARDS = 512  # of each
MOST_CARDS = 16  # that it is fitted to

MOST_IDS = 300_000  # more than the largest vocabulary
MOST_STOPS = 1024
MOST_BANNED_STRINGS = 10_000
LONGEST_PHRASE = 1024
MOST_REWOUND = 4096  # tokens that banned strings take back from a reply
REWOUND_A_TOKEN = 16  # on top of that, for each token that stays

MOST_OPTIONS = 10_000  # texts to choose among
LONGEST_GRAMMAR = 2_000_000  # characters
GRAMMAR_SECONDS = 5.0  # of CPU time
MILLISECONDS_A_TOOL = 25  # on top of that; an ordinary tool takes about 4
TEMPLATE_SECONDS = 5.0  # of the thread's own CPU time, so that a busy server refuses no more
