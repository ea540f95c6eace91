"""Whatever a function reads from outside is followed or refused. This file needs no torch."""

import itertools
import random
import sys

import pytest

from support.probes import probe

with_and_without_source = pytest.mark.parametrize("has_source", [True, False], ids=["file", "repl"])

SETTINGS = """
@dataclasses.dataclass
class Inner:
    s: float = 2.0
@dataclasses.dataclass
class Outer:
    inner: Inner
o = Outer(Inner())
"""
FAMILY = """
class A:
    k = 2.0
    def get(self): return 2.0
    @property
    def p(self): return G
    @classmethod
    def c(cls): return cls.k
class B(A):
    def get(self): return super().get() + 1
    @property
    def p(self): return super().p
    @classmethod
    def c(cls): return super().c()
b, G = B(), 2.0
"""
MODE = "class Mode(enum.Enum):\n A = 2\n B = 3\n def scale(self): return G\nm, G = Mode.A, 2.0"
ENVIRON = "os.environ['S'] = '2'", "os.environ['S'] = '3'"
PARSED = "from cutlass_fuse.frontend import parse_expression\ng = parse_expression('y * 2', ['y'])"
GLOBAL = "G = 2.0\n"


def special(name, result="G", parameters="*_"):
    return f"G = 2.0\nclass C:\n def __{name}__(self, {parameters}): return {result}\no = C()"


# Each is a setup, a body and a change.
IN_CONTEXT = """
V, G = contextvars.ContextVar("v", default=1.0), 1.0
class C:
    v = property(lambda self: V.get())
    g = property(lambda self: G)
c = C()
"""
MANY = "d = {f'k{i}': None for i in range(20)}\n"
ROUNDED = "class Short(float):\n def __repr__(self): return f'{self:.1f}'\ns = Short(1.01)"

FOLLOWED = [
    (IN_CONTEXT, "t = V.set(3.0)\ny = x * c.v\nV.reset(t)\nreturn y + c.v", "V.set(2.0)"),
    (IN_CONTEXT, "global G\nold, G = G, 3.0\ny = x * c.g\nG = old\nreturn y + c.g", "G = 2.0"),
    (MANY + "g = functools.partial(lambda **k: len(k), **d)", "g()", "g.keywords['new'] = 1"),
    (MANY + "def g(**k): return len(k)\ng.__kwdefaults__ = d", "g(a=1)", ""),
    (MANY, "len(json.dumps(d))", "d['new'] = 1"),
    (ROUNDED, "s", "s = Short(1.04)"),
    ("text = '[1]'", "len(ast.literal_eval(text)) + zlib.crc32(b'a') % 2", "text = '1, 2'"),
    ("name = 'math'", "1 + (importlib.util.find_spec(name) is None)", "name = 'no_such_module'"),
    (ENVIRON[0], "float(os.environ['S'])", ENVIRON[1]),
    (ENVIRON[0], "float(os.environ.get('S', '1'))", "del os.environ['S']"),
    ("", "float(os.getenv('S', default='5'))", ENVIRON[1]),
    ("", "1 + ('S' in os.environ)", ENVIRON[1]),
    ("", "try: s = os.environ['S']\nexcept KeyError: s = 7\nreturn x * int(s)", ENVIRON[1]),
    ("undo = sys.argv.pop", "len(sys.argv)", "sys.argv.append('a')"),
    ("undo = lambda: sys.modules.pop('m_')", "1 + ('m_' in sys.modules)", "sys.modules['m_'] = os"),
    ("e = math.e\ndef undo(): math.e = e", "math.e", "math.e = 3"),
    (GLOBAL, "from probe import G as s\nreturn x * s", "G = 3.0"),
    (GLOBAL, "import probe\nreturn x * probe.G", "G = 3.0"),
    ("", "try: from probe import G\nexcept ImportError: G = 1\nreturn x * G", "G = 3.0"),
    ("", "try: s = G\nexcept NameError: s = 1\nreturn x * s", "G = 3.0"),
    ("", "abs(-2)", "abs = lambda n: 5"),
    (GLOBAL, "sys.modules[__name__].G", "G = 3.0"),
    ("d = collections.UserDict()", "1 + ('k' in d)", "d['k'] = 1"),
    ("class D(dict): __getattr__ = dict.__getitem__\nd = D(s=2)", "d.s", "d['s'] = 3"),
    ("class D(dict): __getattr__ = dict.get\nd = D()", "d.s or 2", "d['s'] = 3"),
    ("d = collections.ChainMap({}, {'s': 2})", "(lambda s: s)(**d)", "d.maps[1]['s'] = 3"),
    ("d = collections.Counter(a=2)", "{**d}['a'] + d['b'] + d.most_common()[0][1]", "d['b'] = 3"),
    ("s = {1, 2}", "len(s | {5}) + (3 in s) + max(s)", "s.add(3)"),
    ("d = {'s': 2}; get = d.get", "get('s')", "d['s'] = 3"),
    ("d = {'s': 2}; d['d'] = d", "d['d']['d']['s']", "d['s'] = 3"),
    ("a = array.array('d', [2])", "a[0] + sum(a)", "a[0] = 3"),
    ("v = contextvars.ContextVar('v', default=2)", "v.get()", "v.set(3)"),
    (
        "v = contextvars.ContextVar('v', default=2)",
        "t = v.set(5)\ns = v.get()\nv.reset(t)\nreturn x * s * v.get()",
        "v.set(3)",
    ),
    ("t = threading.local(); t.s = 2", "t.s", "t.s = 3"),
    (SETTINGS, "dataclasses.asdict(o)['inner']['s']", "o.inner.s = 3"),
    (SETTINGS, "dataclasses.astuple(o)[0][0]", "o.inner.s = 3"),
    (SETTINGS, "dataclasses.replace(o).inner.s", "o.inner.s = 3"),
    (SETTINGS, "copy.deepcopy(o).inner.s + copy.copy(o.inner).s", "o.inner.s = 3"),
    (SETTINGS, "1 + (o == Outer(Inner()))", "o.inner.s = 3"),
    (SETTINGS, "1 + (o.inner in [Inner()]) + [Inner(3), Inner()].index(o.inner)", "o.inner.s = 3"),
    (SETTINGS, "len(f'{o}') + len(str([o])) + len('%s' % (o,))", "o.inner.s = 3.25"),
    (SETTINGS, "float('{0.inner.s}'.format(o))", "o.inner.s = 3"),
    (SETTINGS, "operator.attrgetter('inner.s')(o)", "o.inner.s = 3"),
    (SETTINGS, "vars(o.inner)['s'] + o.inner.__dict__.get('t', 0)", "o.inner.t = 3"),
    (SETTINGS, "match o:\n case Outer(Inner(s=s)): return x * s", "o.inner.s = 3"),
    (SETTINGS, "match 2:\n case o.inner.s: return x\nreturn -x", "o.inner.s = 3"),
    (
        SETTINGS + "r = weakref.ref(o); p = weakref.proxy(o)",
        "r().inner.s + p.inner.s",
        "o.inner.s = 3",
    ),
    ("d = collections.UserDict(s=2)", "match d:\n case {'s': s}: return x * s", "d['s'] = 3"),
    ("d = collections.deque([2])", "match d:\n case [s]: return x * s", "d[0] = 3"),
    ("d = collections.deque([2, 1])", "[(a, *_)] = [d]\nreturn x * a", "d[0] = 3"),
    ("d = collections.UserList([2])", "sum(itertools.chain.from_iterable([d]))", "d[0] = 3"),
    ("d = collections.UserList([2])", "np.prod(d) + math.prod(d) + max(0, *d)", "d[0] = 3"),
    ("d = collections.UserList([0])", "return np.flip(x, d)", "d[0] = 1"),
    (FAMILY, "b.get()", "A.get = lambda self: 5.0"),
    (FAMILY, "B().get()", "A.get = lambda self: 5.0"),
    (FAMILY, "b.get()", "b.get = lambda: 5.0"),
    (FAMILY, "b.get()", "b.__class__ = A"),
    (FAMILY, "b.p + B().p", "G = 3.0"),
    (FAMILY, "b.c() + B().c() + B().k", "B.k = 3.0"),
    (FAMILY, "1 + isinstance(b, B)", "b = A()"),
    (FAMILY + "c = b", "1 + (b is c)", "c = B()"),
    (FAMILY + "c = B()", "1 + (b is c) + (b == c) + (id(b) == id(c))", "c = b"),
    (FAMILY + "c = B()", "len({b, c})", "c = b"),
    (FAMILY + "c = B(); d = {b: 2}", "d.get(c, 5)", "c = b"),
    (MODE, "m.value + (m is Mode.A) + (m in (Mode.A,)) + {Mode.A: 1}.get(m, 7)", "m = Mode.B"),
    (MODE, "Mode['A'].scale() + Mode(3).value + len([each for each in Mode])", "G = 3.0"),
    (special("bool", "G > 2"), "2 if o else 3", "G = 3.0"),
    (special("len", "int(G) - 2"), "(o and 2 or 3) + (not o)", "G = 3.0"),
    (special("contains", "G > 2"), "1 + (1 not in o)", "G = 3.0"),
    (special("float"), "math.sqrt(o) + float(o)", "G = 3.0"),
    (special("index", "int(G) - 2"), "return x[o] * [1, 2][o]", "G = 3.0"),
    (special("neg"), "-o + -C()", "G = 3.0"),
    (special("rmod"), "1 % o", "G = 3.0"),
    (special("lt", "G > 2"), "1 + (sorted([o, C()])[0] is o)", "G = 3.0"),
    (special("matmul", "y * G", "y"), "return o @ x + C() @ x", "G = 3.0"),
    (special("getattr"), "o.a + C().b", "G = 3.0"),
    (special("format", "str(G)"), "float(f'{o:>3}')", "G = 3.0"),
    (special("call"), "next(map(o, [1])) + functools.reduce(C(), [1, 2])", "G = 3.0"),
    (special("enter") + "\nC.__exit__ = lambda *_: None", "with o as s: return x * s", "G = 3.0"),
    (
        GLOBAL + "@contextlib.contextmanager\ndef c(): yield G",
        "with c() as s: return x * s",
        "G = 3",
    ),
    (GLOBAL + "def g(): yield from [G]", "sum(g())", "G = 3.0"),
    (GLOBAL + "def d(h): return G", "@d\ndef s(): pass\nreturn x * s", "G = 3.0"),
    (GLOBAL + "g = functools.singledispatch(lambda n: G)", "g(1)", "g.register(int, lambda n: 5)"),
    (GLOBAL + "g = functools.cache(lambda: G)", "g()", "G = 3.0; g.cache_clear()"),
    (GLOBAL, "class C:\n s = G\n def get(self): return self.s\nreturn x * C().get()", "G = 3.0"),
    (GLOBAL + "class P(typing.NamedTuple):\n a: int\n def g(self): return G", "P(1).g()", "G = 3"),
    ("class S(float): pass\ns = S(2); s.t = 2", "s * s.t", "s.t = 3"),
    ("g = cf.fuse(lambda y: y * 2)", "return g(x)", "g = cf.fuse(lambda y: y * 3)"),
    (PARSED, "return g(x)", "g = parse_expression('y * 3', ['y'])"),
    (FAMILY, "1 + callable(b)", "A.__call__ = print"),
    (GLOBAL + "def h(n): return G", "next(itertools.groupby([1], key=h))[0]", "G = 3.0"),
    (GLOBAL + "class D(dict):\n def __missing__(self, key): return G", "D()[1]", "G = 3.0"),
    (special("class_getitem"), "C[1]", "G = 3.0"),
    (special("instancecheck", "G > 2"), "1 + isinstance(1, o)", "G = 3.0"),
    (special("call") + "\nC.g = functools.partialmethod(C.__call__)", "C().g()", "G = 3.0"),
    (FAMILY, "2 if b else 3", "A.__bool__ = lambda self: False"),
    (
        GLOBAL + "class E(Exception):\n def __init__(self): self.s = G",
        "try: raise E\nexcept E as e: return x * e.s",
        "G = 3.0",
    ),
    ("zeros = [0.0] * 99", "math.copysign(1, zeros[3])", "zeros[3] = -0.0"),
    ("d = {n: [n] for n in range(99)}", "d[3][0] + len(d) + isinstance(d, dict)", "d[3][0] = 9"),
    ("def g(): return g.s\ng.s = 2", "g()", "g.s = 3"),
    ("g = lambda y: y", "1 + (g is np.tanh) + (g in (np.ones,))", "g = np.ones"),
]

# Ordinary code, which reads nothing that changes.
ACCEPTED = [
    "logging.getLogger('a').debug('%s', x.shape)\nlogging.debug('a')\nreturn x",
    "with warnings.catch_warnings():\n warnings.simplefilter('ignore')\n"
    " warnings.warn('a')\nreturn x",
    "print(x, x.shape, file=sys.stderr)\nsys.stderr.write('')\nreturn x",
    "return functools.reduce(operator.add, itertools.accumulate([x, x, x], operator.mul))",
    "return sum(a * b for a, b in itertools.product([x], itertools.islice(itertools.count(), 3)))",
    "return functools.partial(np.einsum, 'ij,kj->ik')(x, x) * np.pi * np.finfo(np.float32).max",
    "return x * np.linspace(0, 1, 3, dtype=float).cumsum() + np.sqrt(2 / np.pi) + np.r_[1, 2, 3]",
    "a = np.zeros(3)\na[1:] = 2\na += 1\nreturn x * a",
    "return typing.cast(typing.Optional[list[int]], x)",
    "with contextlib.ExitStack() as s, contextlib.suppress(KeyError), lock:\n"
    " s.enter_context(np.errstate(all='ignore'))\n {}[1]\nreturn x",
    "P = collections.namedtuple('P', 'a b')\nreturn P(x, 2)._replace(b=3).b * x",
    "@dataclasses.dataclass(frozen=True)\nclass P:\n a: int = 2\nreturn x * P().a",
    "@functools.wraps(f)\ndef g(*a, **k): return a[0]\nreturn g(x)",
    "d = collections.defaultdict(list)\nd[1].append(x)\n"
    "n = types.SimpleNamespace(d=d)\nreturn n.d[1][0]",
    "h = [3, 1, 2]\nh.remove(bisect.bisect([0], 9))\nh.sort(key=lambda n: -n)\nreturn x * h[0]",
    "float(fractions.Fraction(1, 2)) + statistics.mean([1, 2]) + json.loads('2') + divmod(7, 2)[0]",
    "int(re.match(r'(\\d)', '3a')[1])",
    "len(os.path.join('a', 'b')) + len(pathlib.Path('a.b').suffix)",
    "s = 2\nreturn x * int('{s}'.format(**locals()))",
    "return cf.fuse(lambda y: y * 2)(x)",
    "try: return x * x.scale\nexcept AttributeError: return x * 2",
    "match x:\n case np.ndarray(ndim=2): return x\nreturn -x",
    "hasattr(x, 'cumsum') + 2 * hasattr(x, 'relu') + 4 * hasattr(x * 2, 'value')",
    "x.size + x.itemsize",
    "return x.var(axis=1) + x.std(1, ddof=1) + x.max(-1, keepdims=True)",
    "return x.max() + x.transpose()",
    "return x.repeat(2, axis=0).transpose(1, 0)",
    "return x * all(n > 1 for n in x.shape)",
]

REFUSED = [
    ("c = itertools.count(1)", "next(c)", "lives outside"),
    ("c = (n for n in range(1, 9))", "for n in c: return x * n", "lives outside"),
    ("c = itertools.count(1)", "sum(map(next, [c]))", "lives outside"),
    (
        "class C:\n n = 0\n @property\n def s(self):\n  C.n += 1\n  return C.n\nc = C()",
        "c.s",
        "each time",
    ),
    ("d = collections.deque()", "d.appendleft(1)\nreturn x", "lives outside"),
    ("d = [1]", "e = d\ne *= 2\nreturn x", "lives outside"),
    ("d = [1]", "operator.iadd(d, [1])[0]", "lives outside"),
    ("d = [1]", "heapq.heappush(d, 1)\nreturn x", "called once"),
    ("d = []\ndef g(): d.append(1)\ndef h(): return len(d)", "g()\nreturn x * h()", "append to"),
    ("v = contextvars.ContextVar('v')", "v.set(1)\nreturn x", "lives outside"),
    ("q = queue.SimpleQueue()\nfor n in range(9): q.put(n)", "q.get()", "called once"),
    ("", "datetime.datetime.now().year", "called once"),
    ("", "next(iter(time.time, 0))", "called once"),
    ("", "random.randint(1, 1)", "called once"),
    ("", "np.random.default_rng().random()", "called once"),
    ("", "os.path.exists('a') + pathlib.Path('a').exists()", "called once"),
    ("", "np.fromfile(os.devnull).sum()", "called once"),
    (GLOBAL, "globals().get('G', 1)", "called once"),
    (GLOBAL + "g = np.frompyfunc(lambda n: G, 1, 1)", "g(1)", "called once"),
    (GLOBAL, "(lambda: 0).__globals__.get('G', 1)", "__globals__"),
    (GLOBAL, "eval('G')", "called once"),
    ("", "try: return x.cumsum(-1)\nexcept AttributeError: return x", "cumsum"),
    ("", "with contextlib.suppress(Exception): x = x.cumsum(-1)\nreturn x", "cumsum"),
    ("", "try: x = x.cumsum(-1)\nfinally: return x", "cumsum"),
    ("", "return getattr(x, 'cumsum', abs)(-1)", "cumsum"),
    *(
        ("", f"return x.{call}", "in NumPy")
        for call in (
            "var()",
            "std(-1)",
            "max(-1)",
            "min(0)",
            "repeat(2)",
            "repeat(2, 1)",
            "transpose(0, 1)",
            "sum(0, float)",
        )
    ),
]


@with_and_without_source
@pytest.mark.parametrize(("setup", "body", "change"), FOLLOWED, ids=[x[1] for x in FOLLOWED])
def test_changes_are_followed(setup, body, change, has_source):
    assert probe(setup, body, change, has_source=has_source) == "followed"


@with_and_without_source
@pytest.mark.parametrize("body", ACCEPTED)
def test_ordinary_python_is_accepted(body, has_source):
    assert probe("lock = threading.Lock()", body, has_source=has_source) == "followed"


@with_and_without_source
@pytest.mark.parametrize(("setup", "body", "message"), REFUSED, ids=[x[1] for x in REFUSED])
def test_what_cannot_be_followed_is_refused(setup, body, message, has_source):
    assert message in probe(setup, body, has_source=has_source)


CLASSES = """
class Plain:
    def __init__(self, v): self.v = v
    def get(self): return self.v
    p = property(get)
class Child(Plain):
    def get(self): return super().get()
class Slots:
    __slots__ = ("v",)
    def __init__(self, v): self.v = v
class Table(collections.abc.Mapping):
    def __init__(self, v): self.data = {"v": v}
    def __getitem__(self, key): return self.data[key]
    def __iter__(self): return iter(self.data)
    def __len__(self): return len(self.data)
class Dotted(dict):
    __getattr__ = dict.__getitem__
Data = dataclasses.make_dataclass("Data", ["v"])
def closed(v): return lambda: v
def module(v):
    made = types.ModuleType("made")
    made.v = v
    return made
"""
ATTRIBUTE = ["{}.v", "getattr({}, 'v', 0)", "operator.attrgetter('v')({})"]
FIELD = [*ATTRIBUTE, "vars({})['v']", "{}.__dict__.get('v')"]
KEY = [
    "{}['v']",
    "{}.get('v')",
    "dict({})['v']",
    "[*{}.values()][0]",
    "(lambda v: v)(**{})",
    "next(v for _, v in {}.items())",
    "operator.itemgetter('v')({})",
]
ITEM = [
    "{}[0]",
    "[*{}][-1]",
    "next(iter({}))",
    "next(reversed({}))",
    "(lambda v: v)(*{})",
    "[v for v, _ in zip({}, 'a')][0]",
    "max({}, key=lambda v: 0)",
    "copy.copy({})[0]",
]
# How to make a holder of a value, the ways to read that back, and how to replace it.
HOLDERS = [
    ("types.SimpleNamespace(v={})", [*FIELD, "copy.copy({}).v"], "{}.v = {}"),
    ("Plain({})", [*FIELD, "{}.get()", "{}.p", "Plain.get({})"], "{}.v = {}"),
    ("Child({})", ["{}.get()", "operator.methodcaller('get')({})"], "{}.v = {}"),
    ("Slots({})", ATTRIBUTE, "{}.v = {}"),
    ("Data({})", [*FIELD, "dataclasses.replace({}).v"], "{}.v = {}"),
    ("module({})", FIELD, "{}.v = {}"),
    ("type('Made', (), dict(v={}))", FIELD, "{}.v = {}"),
    ("dict(v={})", KEY, "{}['v'] = {}"),
    ("collections.OrderedDict(v={})", KEY, "{}['v'] = {}"),
    ("collections.defaultdict(int, v={})", KEY, "{}['v'] = {}"),
    ("collections.UserDict(v={})", KEY, "{}['v'] = {}"),
    ("collections.ChainMap(dict(v={}))", KEY, "{}['v'] = {}"),
    ("Table({})", KEY, "{}.data['v'] = {}"),
    ("Dotted(v={})", [*KEY, "{}.v"], "{}['v'] = {}"),
    ("[{}]", ITEM, "{}[0] = {}"),
    ("collections.deque([{}])", ITEM, "{}[0] = {}"),
    ("collections.UserList([{}])", ITEM, "{}[0] = {}"),
    (
        "closed({})",
        ["{}()", "next(itertools.starmap({}, [()]))"],
        "{}.__closure__[0].cell_contents = {}",
    ),
    ("(lambda v={}: v)", ["{}()"], "{}.__defaults__ = ({},)"),
    ("functools.partial(lambda v: v, v={})", ["{}()"], "{}.keywords['v'] = {}"),
]
LEAVES = [("2.0", "3.0"), ("2", "-1"), ("True", "False"), ("np.ones(3)", "np.arange(3.0)")]
# Ways to come by the global `root`.
ROUTES = [
    "h = root",
    "from probe import root as h",
    "h = (lambda: root)()",
    "h = next(root for _ in 'a')",
    "h = getattr(sys.modules['probe'], 'root')",
    "h = globals()['root']",
]


def generated(seed):
    """A value inside up to three holders. The change replaces it, or one of those."""
    choose = random.Random(seed)
    holders = choose.choices(HOLDERS, k=choose.randint(1, 3))
    old, new = ([leaf] for leaf in choose.choice(LEAVES))
    for make, _, _ in reversed(holders):
        old, new = [make.format(old[0]), *old], [make.format(new[0]), *new]
    read, place, changes = "h", "root", [f"root = {new[0]}"]
    for (_, reads, write), value in zip(holders, new[1:], strict=True):
        changes.append(write.format(place, value))
        read, place = choose.choice(reads).format(read), reads[0].format(place)
    body = f"{choose.choice(ROUTES)}\nreturn x * {read}"
    return f"{CLASSES}\nroot = {old[0]}", body, choose.choice(changes)


@with_and_without_source
def test_generated_reads_are_followed_or_refused(has_source):
    """`globals()`, which is one route in six, is refused."""
    outcomes = []
    for seed in range(300):
        program = generated(seed)
        try:
            outcomes.append(probe(*program, has_source=has_source))
        except AssertionError as error:
            error.add_note(
                f"seed {seed}: {program[0].splitlines()[-1]}\n{program[1]}\n{program[2]}"
            )
            raise
    assert outcomes.count("followed") >= 0.8 * len(outcomes)


MAPPINGS = ["dict", "collections.OrderedDict", "collections.UserDict", "Growing"]
WHOLE_MAPPING = [
    "dict(c)", "{**c}", "(lambda **named: named)(**c)", "sorted(c)", "set(c)", "[*c.values()]",
    "[*c.items()]", "c.keys() | {1}", "collections.OrderedDict(c)", "str(c)", "c.copy()",
    "json.dumps(dict(c))", "[*zip(c, c.values())]", "collections.Counter(c.keys())",
]  # fmt: skip
SEQUENCES = ["list", "collections.deque", "collections.UserList", "set"]
WHOLE_SEQUENCE = [
    "c", "[*c]", "tuple(c)", "sorted(c, key=str)", "(lambda *items: items)(*c)", "str(c)",
    "[*enumerate(c)]", "c.copy()", "dict.fromkeys(c)", "[*itertools.chain(c, 'a')]",
]  # fmt: skip


@pytest.mark.parametrize("size", [2, 40])
@pytest.mark.parametrize(
    ("kind", "read"),
    [*itertools.product(MAPPINGS, WHOLE_MAPPING), *itertools.product(SEQUENCES, WHOLE_SEQUENCE)],
)
def test_a_container_that_grows_is_followed(kind, read, size):
    """Large ones are guarded in other ways than small ones."""
    setup = "Growing = functools.partial(collections.defaultdict, int)\n"
    if kind in MAPPINGS:
        setup += f"c = {kind}({{f'k{{i}}': None for i in range({size})}})"
        change = "c['new'] = 1"
    else:
        setup += f"c = {kind}([None, *range({size})])"
        change = "c.add(-1)" if kind == "set" else "c.append(-1)"
    assert probe(setup, f"len({read})", change) == "followed"


@pytest.mark.skipif(sys.version_info < (3, 15), reason="it has no lazy imports")
@with_and_without_source
def test_a_lazy_import_is_followed(has_source):
    setup = "lazy import colorsys\nlazy from math import tau"
    body = "colorsys.rgb_to_yiq(tau, 1, 0)[0]"
    assert probe(setup, body, "tau = 2", has_source=has_source) == "followed"
