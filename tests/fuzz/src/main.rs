//! Runs the target that `FUZZ_TARGET` names under libFuzzer. The script `tests/fuzz/run` builds and
//! starts it.

#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
mod fuzzer {
    use std::alloc::{GlobalAlloc, Layout, System};
    use std::path::PathBuf;
    use std::sync::LazyLock;

    use panewise_fuzz::{TARGETS, Target};

    /// No input of 64 KiB may need an allocation of this size.
    const MAX_ALLOCATION: usize = 16 << 20;

    /// Fails large allocations. libFuzzer's own limit needs a sanitizer, which stable Rust lacks.
    struct LimitedAllocator;

    // SAFETY: The allocator passes each call on to the system's, or reports a failure with a null
    // pointer.
    unsafe impl GlobalAlloc for LimitedAllocator {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            if layout.size() > MAX_ALLOCATION {
                std::ptr::null_mut()
            } else {
                unsafe { System.alloc(layout) }
            }
        }

        unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
            unsafe { System.dealloc(pointer, layout) }
        }
    }

    #[global_allocator]
    static ALLOCATOR: LimitedAllocator = LimitedAllocator;

    static TARGET: LazyLock<&Target> = LazyLock::new(|| {
        let name = std::env::var("FUZZ_TARGET").unwrap();
        TARGETS
            .iter()
            .find(|target| target.name == name)
            .expect("there is no such target")
    });

    fn write_examples() {
        let corpus = PathBuf::from(std::env::var_os("FUZZ_CORPUS").unwrap());
        for (number, example) in (TARGET.examples)().into_iter().enumerate() {
            std::fs::write(corpus.join(format!("example-{number}")), example).unwrap();
        }
    }

    libfuzzer_sys::fuzz_target!(init: write_examples(), |input: &[u8]| {
        (TARGET.decode)(input);
    });
}

#[cfg(not(fuzzing))]
fn main() {
    eprintln!("start the fuzzer with tests/fuzz/run");
    std::process::exit(2);
}
