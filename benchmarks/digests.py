"""What the record of its data adds to the start of a run on a large folder of images.

python benchmarks/digests.py                  # 100,000 small JPEG files, written to a temporary folder
python benchmarks/digests.py --folder photos  # an image_folder of your own

A start is the time from launching Python until the first round can be played. Each is a process of its own, and the
first has an empty digest cache. The digest of every byte is made beside the first rounds, and before a resume.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

START = """
import json, sys, time
from fling.dataset import provenance

def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start

whole, provenance.complete_record = provenance.complete_record, lambda record, *splits: record
from fling.pipeline.simulation import Simulation

run = Simulation(dict(
    data=dict(dataset='image_folder', data_path=sys.argv[1]), model=dict(name='logistic'), client=dict(client_num=10),
    launcher=dict(name='serial'), other=dict(logging_path=sys.argv[2], quiet=True),
))
ready = time.time()
splits = run.federation.train_set, run.federation.test_set
for split in splits:
    vars(split).pop('_fling_digest', None)  # so that the record is made again, under the clock
record, quick = timed(provenance.data_record, run.args, *splits)
print(json.dumps([ready, quick, timed(whole, record, *splits)[1]]))
run.close()
"""


def write_images(folder: Path, count: int) -> Path:
    """Ten classes of 64 x 64 noise. A hundred pictures take turns, which makes no difference to a digest."""
    rng, pictures = np.random.default_rng(0), [io.BytesIO() for _ in range(100)]
    for picture in pictures:
        Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8)).save(picture, 'JPEG')
    for label in range(10):
        (folder / str(label)).mkdir(parents=True)
    for number in range(count):
        (folder / str(number % 10) / f'{number}.jpg').write_bytes(pictures[number % 100].getvalue())
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument('--folder', type=Path)
    parser.add_argument('--images', type=int, default=100_000)
    parser.add_argument('--starts', type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.folder or write_images(Path(scratch, 'images'), given.images)
        print('| Start | Seconds | Of which the record | Share added | Every byte |\n|---|---:|---:|---:|---:|')
        for number in range(1, given.starts + 1):
            command, launched = [sys.executable, '-c', START, str(folder), f'{scratch}/run'], time.time()
            output = subprocess.check_output(command, env=os.environ | {'XDG_CACHE_HOME': f'{scratch}/cache'})
            ready, quick, whole = json.loads(output.splitlines()[-1])
            start = ready - launched
            print(f'| {number} | {start:.2f} | {quick:.3f} | {quick / (start - quick):.1%} | {whole:.2f} |')


if __name__ == '__main__':
    main()
