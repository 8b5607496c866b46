// A pragma may take effect only at the next declaration, and a precompiled header loses one that is still waiting.
extern "C++" {}
