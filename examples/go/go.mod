module tokenside

go 1.19
