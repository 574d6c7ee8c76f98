//! Links this crate's own tests to libtorch.

mod link;

fn main() {
    link::libtorch();
}
