pub(crate) const BLOCK_BYTES: u64 = 4096;
const BLOCK: usize = BLOCK_BYTES as usize;

/// Whole blocks in aligned memory, as a write past the page cache needs them.
#[derive(Default)]
pub(crate) struct Blocks {
    memory: Vec<u8>,
    start: usize,
}

impl Blocks {
    pub fn of(bytes: &[u8]) -> Self {
        let mut blocks = Self::default();
        blocks.fill(bytes);
        blocks
    }

    /// Holds `bytes`, and then zeros to the end of their last block.
    pub fn fill(&mut self, bytes: &[u8]) {
        let length = bytes.len().next_multiple_of(BLOCK);
        self.memory.clear();
        self.memory.reserve(length + BLOCK);
        self.start = self.memory.as_ptr().align_offset(BLOCK);
        self.memory.resize(self.start, 0);
        self.memory.extend_from_slice(bytes);
        self.memory.resize(self.start + length, 0);
    }

    pub fn bytes(&self) -> &[u8] {
        &self.memory[self.start..]
    }
}
