#![no_main]

use verbus_fuzz_bodies::access::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.plant_seeds(), |input: &[u8]| {
    (TARGET.check)(input);
});
